"""Waiting for threads that Python cannot join, such as Gloo's."""

import itertools
import time

from ddp_watchdog.system.processes import Process, wait_until_idle


def with_threads(monkeypatch, **states):
    """Give this process threads of those names. Each shows the next of its states when asked."""
    names = dict(enumerate(states))
    monkeypatch.setattr(time, "sleep", lambda _: None)
    monkeypatch.setattr(Process, "thread_names", lambda _: names)
    monkeypatch.setattr(Process, "thread_state", lambda _, thread: next(states[names[thread]]))


def test_it_waits_until_the_named_thread_sleeps_and_for_no_other(monkeypatch):
    with_threads(monkeypatch, other=itertools.repeat("R"), gloo=(states := iter("RRSX")))
    wait_until_idle("gloo", 60)
    assert list(states) == ["X"]


def test_it_gives_up_at_the_deadline(monkeypatch):
    with_threads(monkeypatch, gloo=(states := iter("RR")))
    wait_until_idle("gloo", 0)
    assert list(states) == ["R"]
