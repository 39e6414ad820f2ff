"""An error in any one probe costs its detail of the report, and never the verdict."""

import pytest

from ddp_watchdog.monitor.running import RunningChecks
from ddp_watchdog.peers import status
from ddp_watchdog.report import build
from ddp_watchdog.report.text import render
from ddp_watchdog.sources import collector
from ddp_watchdog.system import adapters, host_facts
from simulation import Host, late, simulate, waiting

PROBES = [
    (Host, "work"),
    (Host, "sample"),
    (Host, "prepare_end"),
    (Host, "note_silence"),
    (adapters, "read_ports"),
    (adapters, "read_addresses"),
    (collector, "connections_of"),
    (host_facts, "host_facts"),
    (host_facts, "versions"),
    (RunningChecks, "observe"),
    (RunningChecks, "finish"),
    (status, "status_rows"),
    (build, "explain"),
]


@pytest.mark.parametrize(("owner", "name"), PROBES, ids=[name for _, name in PROBES])
def test_the_verdict_stands(monkeypatch, owner, name):
    calls = []

    def broken(*_, **__):
        calls.append(name)
        raise ZeroDivisionError

    monkeypatch.setattr(owner, name, broken)
    hosts = Host(lambda _: [waiting(0)]), Host(lambda _: [late(1)], stack=())
    host = simulate(*hosts, timeout_s=3, transport="ib")
    assert host.verdict == ("stalled", [1])
    assert "rank 1" in render(build.build_report(host.conclusion)).strip().splitlines()[0]
    assert calls
