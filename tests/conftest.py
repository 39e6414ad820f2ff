import os
import subprocess
import sys
from unittest import mock

import pytest

from ddp_watchdog.commands.main import main
from ddp_watchdog.monitor.running import RunningChecks
from lab import Lab
from launching import CaseRuns, Job

pytest_plugins = ["tiers"]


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
            with mock.patch.dict(os.environ), mock.patch.object(sys, "path", [*sys.path]):
                code = main()
        except SystemExit as leaving:
            code = leaving.code
        return subprocess.CompletedProcess(arguments, code, *capsys.readouterr())

    return run


@pytest.fixture
def strict_running_checks(monkeypatch):
    """A monitor drops these checks' errors, so a test that expects no finding could pass by one."""
    errors = []

    def recording(method):
        def call(*arguments):
            try:
                method(*arguments)
            except Exception as error:
                errors.append(error)

        return call

    for name in ("observe", "finish"):
        monkeypatch.setattr(RunningChecks, name, recording(getattr(RunningChecks, name)))
    yield
    assert errors == []
