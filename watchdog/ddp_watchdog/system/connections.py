"""The state of ranks' TCP connections, asked of the kernel as `ss -ti` does. Nothing is sent.

An interface's counters creep up with retransmissions. Only a socket shows whether data arrives.
"""

import ipaddress
import os
import socket
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from ddp_watchdog.model.log import ignoring, probe
from ddp_watchdog.model.network import Connection

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_INET_DIAG_INFO = 2
_ESTABLISHED, _SYN_SENT = 1, 2
_HEADER = struct.Struct("=IHHII")
_REQUEST = struct.Struct("=BBBxI48x")
# Of inet_diag_msg: the family, the state, both ports and addresses, the unacknowledged bytes and
# the inode.
_SOCKET = struct.Struct("=BB2x2s2s16s16s20xI4xI")
# Of tcp_info: the timeouts in a row, and the milliseconds since data last arrived.
_INFO = struct.Struct("=2xB49xI")


def connections_of(pids: Iterable[int]) -> list[Connection] | None:
    """None where the kernel will not say."""
    inodes = {inode for pid in pids for inode in _socket_inodes(pid)}
    found = []
    try:
        for message in (
            *_dump(socket.AF_INET),
            *probe(lambda: [*_dump(socket.AF_INET6)], list[bytes]()),
        ):
            family, state, near_port, far_port, near, far, queued, inode = _SOCKET.unpack_from(
                message
            )
            if inode in inodes and (info := _attribute(message[_SOCKET.size :], _INET_DIAG_INFO)):
                timeouts, idle_ms = _INFO.unpack_from(info)
                idle_s = idle_ms / 1000 if state == _ESTABLISHED else 1e9
                ends = _end(family, near, near_port), _end(family, far, far_port)
                found.append(Connection(*ends, idle_s, queued, timeouts))
    except (OSError, struct.error):
        return None
    return found


def _socket_inodes(pid: int) -> Iterator[int]:
    with ignoring(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with ignoring(OSError):
                if (target := os.readlink(link)).startswith("socket:["):
                    yield int(target[8:-1])


def _dump(family: int) -> Iterator[bytes]:
    states = 1 << _ESTABLISHED | 1 << _SYN_SENT
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << _INET_DIAG_INFO - 1, states)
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


def _end(family: int, packed: bytes, port: bytes) -> str:
    address = ipaddress.ip_address(packed[:4] if family == socket.AF_INET else packed)
    # The other end of such a connection may be an IPv4 socket, and must be spelled alike.
    return f"{getattr(address, 'ipv4_mapped', None) or address}:{int.from_bytes(port, 'big')}"
