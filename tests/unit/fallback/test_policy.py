"""How `ddp watch` puts together what observers on two hosts have seen. The timeout is 30 s."""

import json
from types import SimpleNamespace

import pytest

from ddp_watchdog.launch.settings import Settings
from ddp_watchdog.supervise.fallback.observer import ENDINGS, OBSERVATIONS, Observation
from ddp_watchdog.supervise.fallback.policy import FallbackPolicy
from simulation import MemoryMailbox
from stack_views import host


class Watch:
    """`ddp watch` on the host of rank 0, which waits in an allreduce."""

    def __init__(self, run_dir, start_timeout_s=0.0):
        self.now = 0
        self.said = []
        self.ended_here = []
        self.mailbox = MemoryMailbox({}, self)
        self._observer = SimpleNamespace(
            latest={}, end=lambda *order: self.ended_here.append(order)
        )
        self._policy = FallbackPolicy(
            Settings(run_dir, hang_timeout_s=30, start_timeout_s=start_timeout_s),
            observer=self._observer,
            mailbox=self.mailbox,
            has_helpers=False,
            say=self.said.append,
            say_no_journal=lambda *_: None,
        )

    def run(self, seconds, other_host=None, **view):
        """Unless `other_host` says what its rank does, it writes nothing."""
        for _ in range(seconds):
            self.now += 1
            own = host("allreduce", 2, silent_s=self.now, **view)
            self._observer.latest["own"] = Observation("own", self.now, (own,))
            if other_host:
                self.publish(host(other_host, 2, 1, silent_s=self.now, **view))
            self._policy.look(self.now)

    def publish(self, view):
        seen = Observation("other", self.now, (view,), "Python was started with -I.")
        self.mailbox.write(OBSERVATIONS, "other", seen)


@pytest.fixture
def watch(tmp_path):
    return Watch(tmp_path)


def test_a_late_rank_on_another_host_is_warned_of_once_and_then_ended(watch, tmp_path):
    watch.run(29, "idle")
    assert ["rank 1 is late" in text for text in watch.said] == [True]
    assert not watch.ended_here
    watch.run(9, "idle")
    assert watch.ended_here == [("own", (1,))]
    assert watch.mailbox.read(ENDINGS, "other", list[int]) == [1]
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["cause"], report["culprits"]) == ("stalled", [1])
    assert report["advice"][-1].endswith("Python was started with -I.")
    assert "attach" not in " ".join(report["advice"])


def test_a_record_that_an_earlier_job_left_blames_nobody(watch):
    watch.publish(host("idle", 2, 1, silent_s=1000))
    watch.run(100)
    assert (watch.said, watch.ended_here) == ([], [])


def test_a_host_must_write_again_once_the_job_is_overdue(watch):
    watch.run(5, "idle")
    watch.publish(host("idle", 2, 1, silent_s=1000))
    watch.run(100)
    assert not watch.ended_here


def test_a_host_that_has_fallen_silent_does_not_keep_the_job_for_ever(watch, tmp_path):
    watch.run(5, "idle")
    watch.run(300)
    assert watch.ended_here == [("own", ())]
    assert json.loads((tmp_path / "report.json").read_text())["cause"] == "undecided"


def test_only_one_of_two_commands_reports(watch, tmp_path):
    watch.mailbox.claim("claims", "other")
    watch.run(40, "idle")
    assert not (tmp_path / "report.json").exists()


@pytest.mark.parametrize("has_joined", [False, True])
def test_the_start_timeout_holds_until_the_ranks_have_met(tmp_path, has_joined):
    watch = Watch(tmp_path, start_timeout_s=600)
    watch.run(40, "idle", has_joined=has_joined)
    assert bool(watch.ended_here) == has_joined


@pytest.mark.parametrize(("value", "ends"), [("0", False), ("3600", False), ("soon", True)])
def test_a_timeout_that_the_jobs_script_has_set_counts(watch, value, ends):
    watch.run(40, "idle", variables={"DDP_HANG_TIMEOUT": value})
    assert bool(watch.ended_here) == ends
