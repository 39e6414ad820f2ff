"""What the kernel says of this process's TCP connections."""

import os
import socket

import pytest

from ddp_watchdog.system.connections import connections_of


@pytest.mark.parametrize(("host", "family"), [("127.0.0.1", "AF_INET"), ("::1", "AF_INET6")])
def test_both_kinds_of_address_are_seen(host, family):
    try:
        server = socket.create_server((host, 0), family=getattr(socket, family))
    except OSError:
        pytest.skip(f"this host has no {host}")
    with server, socket.create_connection(address := server.getsockname()[:2]):
        assert f"{host}:{address[1]}" in [c.remote for c in connections_of([os.getpid()])]
