"""How a rank or a monitor calls the helper that `ddp run` or `ddp watch` keeps on its host.

The socket is a local one with no file, so it opens no port and leaves nothing behind.
"""

import json
import os
import socket
import struct
from collections.abc import Sequence
from typing import Any

HELPER = "DDP_HELPER"  # the variable that names the socket
_DEADLINE_S = 3.0
_CREDENTIALS = struct.Struct("3i")  # pid, user, group


def address_of(name: str) -> str:
    return f"\0mpi-ddp-{name}"


def is_ours(connection: socket.socket) -> bool:
    """Any user of the host could connect to such a socket, or have made it."""
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(peer)[1] == os.geteuid())


def call_helper(
    *request: object, descriptors: Sequence[int] = (), deadline_s: float | None = _DEADLINE_S
) -> Any:
    """`request` is a name and its arguments. Raises OSError or ValueError without an answer."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(deadline_s)
        connection.connect(address_of(os.environ.get(HELPER, "")))
        if not is_ours(connection):
            raise PermissionError("the helper's socket is another user's")
        socket.send_fds(connection, [b" "], descriptors)
        connection.sendall(f"{json.dumps(request)}\n".encode())
        with connection.makefile() as answer:
            return json.loads(answer.readline())
