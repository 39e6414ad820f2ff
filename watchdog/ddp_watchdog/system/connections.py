"""The state of ranks' TCP connections, asked of the kernel as `ss -ti` does. Nothing is sent.

An interface's counters creep up with retransmissions. Only a socket shows whether data arrives.
"""

import functools
import ipaddress
import os
import socket
import struct
import time
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from sys import byteorder

from ddp_watchdog.model.gpu_kinds import GPU_KINDS
from ddp_watchdog.model.log import ignoring, probe
from ddp_watchdog.model.network import Connection
from ddp_watchdog.model.trends import Link
from ddp_watchdog.system.processes import Process

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_INET_DIAG_INFO = 2
_ESTABLISHED, _SYN_SENT = 1, 2
_LISTENING = "listening on"
_HEADER = struct.Struct("=IHHII")
_REQUEST = struct.Struct("=BBBxI48x")
# Of inet_diag_msg: the family, the state, both ports and addresses, the unacknowledged bytes and
# the inode.
_SOCKET = struct.Struct("=BB2x2s2s16s16s20xI4xI")
# Of tcp_info: the timeouts in a row, and the milliseconds since data last arrived.
_INFO = struct.Struct("=2xB49xI")
# Also of tcp_info: the state of recovery from losses, the size of a segment, the segments that are
# not yet acknowledged, the milliseconds since data last left, the bytes acknowledged, and the
# shortest round trip in microseconds.
_FLOW = struct.Struct("=xB14xI4xI16xI72xQ20xI")
_RECEIVED = struct.Struct("=128xQ")  # also of tcp_info: the bytes that have arrived
# Of unix_diag_req: the family, the states and what to show. Of unix_diag_msg: the inode.
_UNIX_REQUEST, _UNIX_SOCKET = struct.Struct("=B3xI4xI8x"), struct.Struct("=4xI8x")
_ALL_STATES, _UNIX_NAME_AND_PEER = 0xFFFFFFFF, 0x5
_KEEP_ALIVE_BYTES_PER_S = 256

Ends = tuple[str, str]  # of a connection: the local address and port, and the remote ones


def connections_of(
    pids: Iterable[int], keep_alives: Container[Ends] = ()
) -> list[Connection] | None:
    """None where the kernel will not say. What the `keep_alives` carry is no data."""
    found = []
    try:
        for state, ends, queued, info in _tcp_sockets(_inodes_of(pids)):
            timeouts, idle_ms = _INFO.unpack_from(info)
            carries_data = state == _ESTABLISHED and ends not in keep_alives
            found.append(
                Connection(*ends, idle_ms / 1000 if carries_data else 1e9, queued, timeouts)
            )
    except (OSError, struct.error):
        return None
    return found


class KeepAlives:
    """Finds the connections that carry nothing but NCCL's signs of life.

    Since version 2.24, NCCL's processes send each other a few bytes every second, even in a hang.
    Their connections look like any other, so they are told by how little they carry from now on.
    """

    def __init__(self, pids: Iterable[int]) -> None:
        self._pids = [pid for pid in pids if _has_a_gpu_open(pid)]
        self._began = time.monotonic()
        self._at_first = self._received()

    def _received(self) -> dict[Ends, int]:
        sockets = _tcp_sockets(_inodes_of(self._pids)) if self._pids else ()
        return probe(lambda: {s[1]: _RECEIVED.unpack_from(s[3])[0] for s in sockets}, {})

    def ends(self) -> set[Ends]:
        most = _KEEP_ALIVE_BYTES_PER_S * (time.monotonic() - self._began + 1)
        received = self._received().items()
        return {ends for ends, now in received if 0 < now - self._at_first.get(ends, 0) <= most}


def _has_a_gpu_open(pid: int) -> bool:
    files = tuple(kind.device_file for kind in GPU_KINDS.values())
    return any(target.startswith(files) for target in Process.of(pid).descriptors().values())


class LinkMeter:
    """Measures for how much of the time some processes' data is on its way to other hosts."""

    def __init__(self, pids: Iterable[int], own_addresses: Iterable[str]) -> None:
        self._inodes = _inodes_of(pids)
        self._own_addresses = set(own_addresses)
        self._started = time.monotonic()
        self._looks = self._busy_looks = 0
        self._in_transit: Counter[str] = Counter()  # looks, by address
        self._round_trips_s: dict[str, float] = {}
        # By address and then by connection: the bytes acknowledged at the first and latest looks.
        self._delivered: dict[str, dict[Ends, list[int]]] = defaultdict(dict)

    def look(self) -> None:
        busy = set()
        for _, ends, queued, info in _tcp_sockets(self._inodes):
            address = ends[1].rpartition(":")[0]
            if address in self._own_addresses or address.startswith("127."):
                continue
            recovery, segment, unanswered, idle_ms, delivered, trip_us = _FLOW.unpack_from(info)
            self._delivered[address].setdefault(ends, [delivered, delivered])[1] = delivered
            self._round_trips_s[address] = trip_us / 1e6
            # A receiver may put off its answer to a short message, which has then long arrived.
            # And while a late receiver has no room, nothing is sent that could go unanswered.
            if unanswered and (queued > 2 * segment or recovery or 1000 * (idle_ms + 1) <= trip_us):
                busy.add(address)
        self._looks += 1
        self._busy_looks += bool(busy)
        self._in_transit.update(busy)

    @property
    def in_transit(self) -> float:
        """The share of the looks at which data was on its way on any link."""
        return self._busy_looks / max(self._looks, 1)

    def busiest(self, most: int) -> tuple[Link, ...]:
        seconds = time.monotonic() - self._started
        return tuple(
            Link(
                address,
                looks / self._looks,
                sum(last - first for first, last in self._delivered[address].values()) / seconds,
                self._round_trips_s[address],
            )
            for address, looks in self._in_transit.most_common(most)
        )


def _inodes_of(pids: Iterable[int]) -> set[int]:
    return {inode for pid in pids for inode in _socket_inodes(pid)}


def _tcp_sockets(inodes: set[int]) -> Iterator[tuple[int, Ends, int, bytes]]:
    """Yield each one's state, its two ends, its unacknowledged bytes and its `tcp_info`."""
    over_ipv6 = probe(lambda: [*_dump(socket.AF_INET6)], list[bytes]())
    for message in (*_dump(socket.AF_INET), *over_ipv6):
        family, state, near_port, far_port, near, far, queued, inode = _SOCKET.unpack_from(message)
        if inode in inodes and (info := _attribute(message[_SOCKET.size :], _INET_DIAG_INFO)):
            yield state, (_end(family, near, near_port), _end(family, far, far_port)), queued, info


def internet_peer(process: Process, inode: int) -> str:
    """The other end of a TCP or UDP socket. Empty for a socket of another kind."""
    for table in ("tcp", "tcp6", "udp", "udp6"):
        for row in map(str.split, process.read(f"net/{table}").splitlines()[1:]):
            if row[9] == str(inode):
                near, far = map(_end_from_table, row[1:3])
                return f"{_LISTENING} {near}" if far.endswith(":0") else far
    return ""


def listening_ports(process: Process, descriptors: Iterable[int] | None = None) -> set[str]:
    """Of those descriptors, or of all."""
    targets = process.descriptors()
    chosen = (targets.get(d, "") for d in (targets if descriptors is None else descriptors))
    peers = (internet_peer(process, int(t[8:-1])) for t in chosen if t.startswith("socket:["))
    return {peer.rpartition(":")[2] for peer in peers if peer.startswith(_LISTENING)}


def local_peer(inode: int) -> tuple[str, int]:
    """Of a Unix socket: the path that it is connected to or listens on, and its peer's inode."""
    sockets = {}
    with ignoring(OSError, struct.error):
        for message in _ask(_UNIX_REQUEST.pack(socket.AF_UNIX, _ALL_STATES, _UNIX_NAME_AND_PEER)):
            name, peer = (_attribute(message[_UNIX_SOCKET.size :], kind) for kind in (0, 2))
            path = os.fsdecode(name).rstrip("\0").replace("\0", "@")
            sockets[_UNIX_SOCKET.unpack_from(message)[0]] = path, int.from_bytes(peer, byteorder)
    own_path, peer_inode = sockets.get(inode, ("", 0))
    return sockets.get(peer_inode, ("", 0))[0] or own_path, peer_inode


def _end_from_table(text: str) -> str:
    """/proc writes an address as words of 32 bits in the host's byte order."""
    address, port = text.split(":")
    words = (int(address[start : start + 8], 16) for start in range(0, len(address), 8))
    packed = b"".join(word.to_bytes(4, byteorder) for word in words)
    family = socket.AF_INET if len(packed) == 4 else socket.AF_INET6
    return _end(family, packed, bytes.fromhex(port))


def _socket_inodes(pid: int) -> Iterator[int]:
    targets = Process.of(pid).descriptors().values()
    return (int(target[8:-1]) for target in targets if target.startswith("socket:["))


def _dump(family: int) -> Iterator[bytes]:
    states = 1 << _ESTABLISHED | 1 << _SYN_SENT
    return _ask(_REQUEST.pack(family, socket.IPPROTO_TCP, 1 << _INET_DIAG_INFO - 1, states))


def _ask(request: bytes) -> Iterator[bytes]:
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 1, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(2)
        kernel.send(header + request)
        while True:
            data, start = kernel.recv(1 << 16), 0
            while start < len(data):
                length, kind, *_ = _HEADER.unpack_from(data, start)
                body = data[start + _HEADER.size : start + length]
                if kind != _SOCK_DIAG_BY_FAMILY:  # the end, with an error number or 0
                    if any(body[:4]):
                        raise OSError("the kernel has no socket diagnostics")
                    return
                yield body
                start += length + -length % 4


def _attribute(data: bytes, wanted: int) -> bytes:
    while data:
        length, kind = struct.unpack_from("=HH", data)
        if kind == wanted:
            return data[4:length]
        data = data[max(length + -length % 4, 4) :]
    return b""


@functools.lru_cache(maxsize=4096)
def _end(family: int, packed: bytes, port: bytes) -> str:
    address = ipaddress.ip_address(packed[:4] if family == socket.AF_INET else packed)
    # The other end of such a connection may be an IPv4 socket, and must be spelled alike.
    return f"{getattr(address, 'ipv4_mapped', None) or address}:{int.from_bytes(port, 'big')}"
