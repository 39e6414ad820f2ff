"""Proves at start-up that the transport works, and finds out which one it is."""

from array import array
from collections import Counter

from mpi4py import MPI

from ddp.comm.core.group import Group
from ddp_watchdog.model.errors import CorruptionError
from ddp_watchdog.model.evidence import START_UP_CHECK
from ddp_watchdog.model.route import Route
from ddp_watchdog.report.phrases import size_text
from ddp_watchdog.system import adapters

DEADLINE_S = 10.0
_BUCKET_BYTES = 4 << 20
_PERIOD = 1024
_SMALLEST_PACKET_BYTES = 4096  # at the largest MTU of RDMA, so the fewest packets to expect


def prove_transport(world: Group, route: Route) -> list[str]:
    """Collective. Returns the interfaces or ports of this host that carried the data."""
    _known_answer(world, 1)
    before = _received() if route.networked else Counter()
    world.barrier(START_UP_CHECK)
    _known_answer(world, _BUCKET_BYTES // 4)
    # A host receives the whole sum, less its own ranks' part, perhaps over several ports.
    moved = (_received() if route.networked else Counter()) - before
    return sorted(name for name, size in moved.items() if size >= _BUCKET_BYTES // 16)


def _known_answer(world: Group, count: int) -> None:
    def pattern(offset: int, factor: int) -> "array[int]":
        period = min(count, _PERIOD)
        return array("I", [(offset + factor * i) % 2**32 for i in range(period)]) * (
            count // period
        )

    values, size = pattern(world.rank + 1, 1), world.size
    with world.call("allreduce", START_UP_CHECK, size=4 * count):
        world.mpi.Allreduce(MPI.IN_PLACE, [values, MPI.UINT32_T])
    if values.tobytes() != pattern(size * (size + 1) // 2, size).tobytes():
        raise CorruptionError(f"an allreduce of {size_text(4 * count)} gave a wrong sum")


def _received() -> Counter[str]:
    received = Counter(adapters.received_by_interface())
    for port in adapters.read_ports():
        unit = 1 if port.counts_bytes else _SMALLEST_PACKET_BYTES
        received[port.name] = unit * (port.received or 0)
    return received


def confirmation(route: Route, carriers: list[str]) -> str:
    """A few words for the header, on what the counters showed."""
    if any(device in carriers for device in route.devices):
        return "confirmed by its counters"
    if carriers:
        return f"the counters show {', '.join(carriers)}"
    return "unused within one host" if route.hosts == 1 and route.transport else ""


def missed_rdma(route: Route, carriers: list[str]) -> bool:
    """Whether the counters prove that TCP carried what RDMA should have."""
    countable = [p.name for p in adapters.read_ports() if p.received is not None]
    return (
        route.transport == "ib"
        and all(device in countable for device in route.devices)
        and bool(set(carriers) - {"lo"})
        and not any(device in carriers for device in route.devices)
    )
