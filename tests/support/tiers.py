"""A pytest plug-in that decides which tests run, beside which others, and whether they may skip."""

import fcntl
import os
from pathlib import Path

import pytest

_TURNS = pytest.StashKey()


def marks_for(name, in_make_test=(), in_ci=()):
    """For one of many faults. CI launches one of each cause, and replays the others' evidence."""
    if name in in_make_test:
        return []
    return [pytest.mark.slow] if name in in_ci else [pytest.mark.slow, pytest.mark.repeat]


def repeats_but(cases, *kept):
    """Parameters of which CI runs only `kept`, which names each by itself or its first part."""
    parts = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*p, marks=() if p[0] in kept else pytest.mark.repeat) for p in parts]


def _is_a_repeat(item):
    """`repeat("core")` holds only where that marker has chosen the tests."""
    tier = item.config.getoption("markexpr")
    return any(not mark.args or tier in mark.args for mark in item.iter_markers("repeat"))


def _group_of(item):
    """Tests that share a launched job must run on the same worker, or each would launch it."""
    definitions = [found[-1] for found in item._fixtureinfo.name2fixturedefs.values()]
    if _runs_alone(item):
        return "alone"
    if "case_runs" in item.fixturenames:
        return f"{item.originalname}{item.callspec.params.get('ranks', '')}"
    return item.path.stem if any(each.scope == "module" for each in definitions) else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if os.environ.get("TEST_REPEATS") == "0":
        config.hook.pytest_deselected(items=[item for item in items if _is_a_repeat(item)])
        items[:] = [item for item in items if not _is_a_repeat(item)]
    for item in items:
        if "unit" in item.path.parts:
            item.add_marker(pytest.mark.versions)
            if not item.get_closest_marker("needs_torch"):
                item.add_marker(pytest.mark.pythons)
        if group := _group_of(item):
            item.add_marker(pytest.mark.xdist_group(group))


def _fail_a_skip_in_ci(report):
    """Otherwise a missing program or model would leave the run green, with its tests not run."""
    if os.environ.get("CI") and report.skipped:
        report.outcome = "failed"
        report.longrepr = f"In CI, no test may be skipped: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_a_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_a_skip_in_ci((yield))


def _runs_alone(item):
    return bool(item and item.get_closest_marker("alone"))


class _Turns:
    """A lock among pytest's workers, which ordinary tests share and an `alone` test does not."""

    def __init__(self, folder):
        self._queue, self._cores = ((folder / name).open("w") for name in ("queue", "cores"))

    def take(self, alone):
        # Whoever waits holds the queue, so that later tests cannot keep an `alone` one waiting.
        fcntl.flock(self._queue, fcntl.LOCK_EX)
        fcntl.flock(self._cores, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        fcntl.flock(self._queue, fcntl.LOCK_UN)

    def give_back(self):
        fcntl.flock(self._cores, fcntl.LOCK_UN)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item, nextitem):
    config = item.config
    if not hasattr(config, "workerinput"):  # tests run one at a time anyway
        return (yield)
    if _TURNS not in config.stash:
        config.stash[_TURNS] = _Turns(Path(config.getoption("basetemp")).parent)
    turns = config.stash[_TURNS]
    turns.take(_runs_alone(item))
    try:
        return (yield)
    finally:
        turns.give_back()
