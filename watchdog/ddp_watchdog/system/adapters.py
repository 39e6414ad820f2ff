"""A host's network interfaces and RDMA ports, as sysfs shows them."""

import ipaddress
import socket
from pathlib import Path

import psutil

from ddp_watchdog.model.network import Interface, Port

SYSFS = Path("/sys")
_ERROR_COUNTERS = (
    "counters/symbol_error",
    "counters/link_downed",
    "counters/port_rcv_errors",
    "counters/port_xmit_discards",
    "hw_counters/local_ack_timeout_err",
    "hw_counters/retry_exceeded_err",
)


def read_interfaces() -> list[Interface]:
    states = psutil.net_if_stats()
    return [
        Interface(
            name,
            str(ipaddress.IPv4Interface(f"{entry.address}/{entry.netmask or 32}")),
            up=name in states and states[name].isup,
            megabits=states[name].speed if name in states else 0,
        )
        for name, entries in sorted(psutil.net_if_addrs().items())
        for entry in entries
        if entry.family == socket.AF_INET
    ]


def read_addresses() -> tuple[str, ...]:
    """Of IPv4 and IPv6."""
    entries = (entry for entries in psutil.net_if_addrs().values() for entry in entries)
    families = socket.AF_INET, socket.AF_INET6
    return tuple(entry.address.partition("%")[0] for entry in entries if entry.family in families)


def received_by_interface() -> dict[str, int]:
    counters = psutil.net_io_counters(pernic=True, nowrap=False)
    return {name: counter.bytes_recv for name, counter in counters.items()}


def read_ports(sysfs: Path = SYSFS) -> list[Port]:
    return [_port(folder) for folder in sorted(sysfs.glob("class/infiniband/*/ports/*"))]


def has_slingshot(sysfs: Path = SYSFS) -> bool:
    return any(sysfs.glob("class/cxi/*"))


def _port(folder: Path) -> Port:
    device = folder.parent.parent
    by_gid = map(_text, folder.glob("gid_attrs/ndevs/[0-7]"))
    own = (
        interface.name
        for interface in device.glob("device/net/*")
        if (_number(interface / "dev_port") or 0) + 1 == int(folder.name)
    )
    words, packets = (
        _number(folder / name) for name in ("counters/port_rcv_data", "hw_counters/rcvd_pkts")
    )
    # Old adapters have 32-bit counters, which stay at their maximum once they reach it.
    words = None if words == 2**32 - 1 else words
    errors = {Path(name).name: _number(folder / name) for name in _ERROR_COUNTERS}
    rate = _text(folder / "rate").partition(" ")[0]
    driver = device / "device/driver"
    return Port(
        name=f"{device.name}:{folder.name}",
        state=_text(folder / "state").rpartition(" ")[2],
        link_layer=_text(folder / "link_layer"),
        gigabits=float(rate) if rate.replace(".", "", 1).isdecimal() else 0.0,
        firmware=_text(device / "fw_ver"),
        driver=f"{driver.resolve().name} {_text(driver / 'module/version')}".strip()
        if driver.exists()
        else "",
        interfaces=tuple(sorted({*filter(None, by_gid), *own})),
        received=packets if words is None else 4 * words,
        counts_bytes=words is not None,
        errors={name: count for name, count in errors.items() if count},
    )


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:  # many of these files exist and yet cannot be read
        return ""


def _number(path: Path) -> int | None:
    text = _text(path)
    return int(text) if text.isdecimal() else None
