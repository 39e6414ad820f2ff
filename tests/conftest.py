import os
import subprocess
import sys

import pytest

import ddp.cli
from lab import Lab
from launching import CaseRuns, Job


@pytest.fixture
def start(tmp_path):
    """Starts a job in the test's folder. Whatever is still running afterwards is killed."""
    jobs = []

    def start_job(arguments, ranks=4, **options):
        jobs.append(Job(tmp_path, arguments, ranks, **options))
        return jobs[-1]

    yield start_job
    for job in jobs:
        job.kill()


@pytest.fixture(scope="session")
def namespaces():
    with Lab() as lab:
        yield lab


@pytest.fixture
def lab(namespaces):
    yield namespaces
    namespaces.mend()


@pytest.fixture(scope="session")
def case_runs(tmp_path_factory):
    return CaseRuns(tmp_path_factory)


@pytest.fixture
def ddp_main(monkeypatch, capsys):
    """Runs the `ddp` command in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ddp", *map(str, arguments)])
        try:
            code = ddp.cli.main()
        except SystemExit as leaving:
            code = leaving.code
        return subprocess.CompletedProcess(arguments, code, *capsys.readouterr())

    return run


def is_a_repeat(item):
    """`repeat("core")` holds only where that marker has chosen the tests."""
    tier = item.config.getoption("markexpr")
    return any(not mark.args or tier in mark.args for mark in item.iter_markers("repeat"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests that share a launched job must run on the same worker, or each would launch it."""
    if os.environ.get("TEST_REPEATS") == "0":
        config.hook.pytest_deselected(items=[item for item in items if is_a_repeat(item)])
        items[:] = [item for item in items if not is_a_repeat(item)]
    for item in items:
        if "unit" in item.path.parts:
            item.add_marker(pytest.mark.pythons)
            item.add_marker(pytest.mark.versions)
        definitions = [found[-1] for found in item._fixtureinfo.name2fixturedefs.values()]
        if "case_runs" in item.fixturenames:
            ranks = item.callspec.params.get("ranks", "")
            item.add_marker(pytest.mark.xdist_group(f"{item.originalname}{ranks}"))
        elif any(definition.scope == "module" for definition in definitions):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
