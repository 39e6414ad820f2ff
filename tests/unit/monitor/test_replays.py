"""The monitor on evidence from real jobs, for each program that the recorders are tested with."""

import pytest

import compiling
import nccl_jobs
import plain_jobs
import torch_jobs
from ddp_watchdog.report.build import build_report
from ddp_watchdog.sources import collector
from replay import RECORDINGS, Replay
from verdicts import Case

CASES = {f"mpi4py/{name}": case for name, case in plain_jobs.CASES.items()}
CASES |= {f"c/{name}": case for name, case in compiling.CASES.items()}
CASES |= {
    f"torch/{name}": Case(cause, culprits, op or "-", [])
    for name, (cause, culprits, op, _) in torch_jobs.EXPECTED.items()
}
CASES["torch/healthy"] = Case.parse("healthy", [])
for case in nccl_jobs.FAULTY:
    CASES[f"nccl/{case}"] = Case(*nccl_jobs.EXPECTED[case.partition("-")[0]][:3], [])
CASES |= {f"nccl/{case}": Case.parse("healthy", []) for case in nccl_jobs.HEALTHY}
HEALTHY = [name for name, case in CASES.items() if case.cause == "healthy"]


@pytest.fixture(autouse=True)
def no_look_at_this_hosts_processes(monkeypatch):
    """By now, the recorded pids belong to other processes."""
    monkeypatch.setattr(collector, "connections_of", lambda *_: None)


@pytest.mark.parametrize("name", [name for name in CASES if name not in HEALTHY])
def test_a_fault_gets_its_cause_its_ranks_and_its_call(name):
    # A recording ends with its verdict, and today's monitor may look a few times more.
    case, report = CASES[name], build_report(Replay(name, extra_looks=4).watch())
    assert (report.cause, report.culprits) == (case.cause, case.culprits), report.summary
    assert case.op == "-" or report.collective.op.replace(" ", "_") == case.op, report.summary
    if case.lines and name.startswith("mpi4py/"):  # a line's number changes with each edit
        for culprit in case.culprits:
            functions = [frame.function for frame in report.ranks[culprit].stack]
            assert name.replace("mpi4py/", "case_") in functions


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_is_neither_ended_nor_warned_of(name):
    replay = Replay(name)
    assert (replay.watch(), replay.said) == (None, [])


def test_no_recording_has_lost_its_program():
    stored = (path.relative_to(RECORDINGS) for path in RECORDINGS.glob("*/*"))
    assert {str(path).removesuffix(".jsonl.xz") for path in stored} == set(CASES)
