"""Which ranks without a journal `ddp watch` may judge, and end."""

import os

import pytest

from ddp_watchdog.diagnosis.silence import timeout_in_force
from ddp_watchdog.launch.settings import Settings
from ddp_watchdog.sources.stacks.ranks import FoundJob
from ddp_watchdog.supervise.fallback import before_start
from ddp_watchdog.system.processes import Process


def source_for(size):
    ranks = dict.fromkeys(range(2), Process.of(os.getpid()))
    return before_start._Processes(FoundJob("", size, ranks), Settings(), "/absent")


@pytest.mark.parametrize(("size", "limit_s"), [(2, 3000), (4, 0)])
def test_only_a_whole_job_has_a_limit(monkeypatch, size, limit_s):
    monkeypatch.setattr(before_start, "has_started", lambda _: False)
    source = source_for(size)
    assert timeout_in_force(source.look(), source.settings.hang_timeout_s) == limit_s


def test_ranks_that_have_started_their_library_are_left_alone(monkeypatch):
    monkeypatch.setattr(before_start, "has_started", lambda _: True)
    assert source_for(2).look() is None
