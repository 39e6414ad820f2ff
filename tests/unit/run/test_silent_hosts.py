"""When `ddp run` gives a host up. Its helpers here answer at once, or never."""

import json
import socket
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from ddp_launch.run import lost_hosts
from ddp_launch.run.lost_hosts import Heartbeats, LostHosts
from ddp_watchdog.model.evidence import Call, JobSnapshot, Kind
from ddp_watchdog.model.host_evidence import HostEvidence
from ddp_watchdog.system.fence import FENCE, is_fenced_off, marker_prefix
from ddp_watchdog.system.records import encode
from simulation import waiting

CALL = Call("allreduce", 8, kind=Kind.COLLECTIVE)


class Hosts:
    """Hosts a, b and c have a rank each. The ranks that answer have waited for `waited_s`."""

    name = "run"

    def __init__(self, run_dir):
        self.run_dir, self.hosts, self.away, self.waited_s = run_dir, ["a", "b", "c"], set(), 10
        self.held, self.ended = [], set()
        self.heartbeats = Heartbeats(self, 12)
        self.heartbeats.job_runs = True
        self.judge = LostHosts(self, self.heartbeats, dict.fromkeys(self.hosts, 1), "attempt")

    def hostname(self, host):
        return host

    def drop(self, hosts):
        self.hosts = [host for host in self.hosts if host not in hosts]

    def ask(self, host, request, *_):
        rank, answer = "abc".index(host), Future()
        job = JobSnapshot(3, {rank: waiting(rank, CALL, host=host)})
        seen = HostEvidence(host, job, "attempt-1", silent_s=self.waited_s or 0)
        if host in self.away:
            self.held.append(answer)
        else:
            answer.set_result([encode(seen)] * (self.waited_s is not None))
            self.ended |= {host} if request == "end_ranks" else set()
        return answer

    def come_back(self):
        self.away.clear()
        while self.held:
            self.held.pop().set_result(None)

    def given_up_after_s(self, within_s):
        for tick in range(2 * within_s):
            self.heartbeats.tick()
            if self.judge.give_up_any():
                return tick / 2
        return None


@pytest.fixture
def hosts(tmp_path):
    return Hosts(tmp_path)


@pytest.mark.parametrize("waited_s", [10, None], ids=["ranks wait", "no rank has a journal"])
def test_a_silent_host_is_blamed_and_fenced_off(hosts, tmp_path, monkeypatch, waited_s):
    hosts.away, hosts.waited_s = {"b"}, waited_s
    assert hosts.given_up_after_s(60) == 12
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["cause"], report["culprits"]) == ("unreachable", [1])
    assert (hosts.hosts, hosts.ended) == (["a", "c"], {"a", "c"})
    monkeypatch.setenv(FENCE, marker_prefix(tmp_path, hosts.name))
    for host in "ab":
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        assert is_fenced_off() == (host == "b")


def test_silences_do_not_add_up(hosts):
    for _ in range(5):
        hosts.away = {"b"}
        assert hosts.given_up_after_s(11) is None
        hosts.come_back()


def test_a_job_whose_ranks_do_not_wait_is_spared(hosts):
    hosts.away, hosts.waited_s = {"b"}, 0.1
    assert hosts.given_up_after_s(60) is None
    assert "b" in hosts.hosts


def test_a_host_whose_sentinel_still_writes_is_spared(hosts, monkeypatch):
    def published(_):
        written = hosts.heartbeats.silent_s["b"] // 5
        return [SimpleNamespace(written=written, outline=SimpleNamespace(host="b"))]

    monkeypatch.setattr(lost_hosts, "published", published)
    hosts.away = {"b"}
    assert hosts.given_up_after_s(60) is None


def test_nobody_is_blamed_if_it_is_the_launching_host_that_is_cut_off(hosts):
    hosts.away = {"a", "b", "c"}
    assert hosts.given_up_after_s(60) is None


def test_between_attempts_a_silence_alone_drops_a_helper(hosts):
    hosts.away, hosts.heartbeats.job_runs = {"b"}, False
    for _ in range(25):
        hosts.heartbeats.tick()
    assert hosts.hosts == ["a", "c"]
