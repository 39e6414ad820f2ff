"""What the kernel says of this process's TCP connections."""

import os
import socket

import pytest

from ddp_watchdog.system import connections
from ddp_watchdog.system.connections import connections_of


@pytest.mark.parametrize(("host", "family"), [("127.0.0.1", "AF_INET"), ("::1", "AF_INET6")])
def test_both_kinds_of_address_are_seen(host, family):
    try:
        server = socket.create_server((host, 0), family=getattr(socket, family))
    except OSError:
        pytest.skip(f"this host has no {host}")
    with server, socket.create_connection(address := server.getsockname()[:2]):
        assert f"{host}:{address[1]}" in [c.remote for c in connections_of([os.getpid()])]


@pytest.mark.parametrize(
    ("has_gpu", "sent", "counts"), [(True, 64, False), (True, 50_000, True), (False, 64, True)]
)
def test_a_few_bytes_between_processes_on_gpus_are_no_data(monkeypatch, has_gpu, sent, counts):
    monkeypatch.setattr(connections, "_has_a_gpu_open", lambda _: has_gpu)
    server = socket.create_server(("127.0.0.1", 0))
    with server, socket.create_connection(server.getsockname()) as near, server.accept()[0] as far:

        def pass_on(size):
            far.sendall(bytes(size))
            near.recv(size, socket.MSG_WAITALL)

        pass_on(50_000)  # what came before does not matter
        keep_alives = connections.KeepAlives([os.getpid()])
        pass_on(sent)
        found = connections_of([os.getpid()], keep_alives.ends())
        (idle_s,) = [c.idle_s for c in found if c.local.endswith(f":{near.getsockname()[1]}")]
    assert (idle_s < 1000) == counts
