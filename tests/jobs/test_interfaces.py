"""torch.distributed and Horovod programs on real ranks. The cases are in programs/."""

import json
import re

import pytest
import torch

from cases import case_names
from launching import EXAMPLES, PROGRAMS, QUICK
from verdicts import NEVER, assert_verdict

FAULTS = PROGRAMS / "interface_faults.py"
HEAVY = pytest.mark.heavy
# The backend refuses an older torch, so that version's suite leaves its cases out.
ELSEWHERE_TOO = [pytest.mark.core, *([pytest.mark.versions] if torch.__version__ >= "2.7" else [])]
SHORT = {"DDP_HANG_TIMEOUT": "2"}


@pytest.mark.repeat("core")
@pytest.mark.parametrize("case", case_names("backend_cases"))
@pytest.mark.parametrize(
    "ranks",
    [pytest.param(2, marks=ELSEWHERE_TOO), pytest.param(4, marks=[HEAVY, pytest.mark.repeat])],
)
def test_the_backend(case_runs, ranks, case):
    case_runs.check("backend_cases", ranks, case)


@pytest.mark.repeat
@pytest.mark.heavy
@pytest.mark.parametrize("case", case_names("parallelism_cases"))
def test_pytorchs_parallelism_equals_one_process(case_runs, case):
    case_runs.check("parallelism_cases", 4, case)


@pytest.mark.parametrize("case", case_names("horovod_cases"))
def test_the_horovod_layer(case_runs, case):
    case_runs.check("horovod_cases", 3, case)


@pytest.mark.repeat
@pytest.mark.heavy
@pytest.mark.parametrize("program", ["backend_cases", "horovod_cases"])
def test_without_threads_in_mpi(start, program):
    cases = {"backend_cases": ["tags_and_any_source"], "horovod_cases": ["join"]}[program]
    env = {"MPI4PY_RC_THREAD_LEVEL": "serialized", "ONLY_CASE": "|".join(cases)}
    job = start([PROGRAMS / f"{program}.py"], ranks=2, env=env | QUICK).succeed()
    outcomes = [json.loads(path.read_text()) for path in job.folder.glob("outcomes-*.json")]
    assert outcomes == [dict.fromkeys(cases, "passed")] * 2


@pytest.mark.repeat
@pytest.mark.heavy
def test_pytorchs_own_distributed_tests_pass(start):
    job = start([PROGRAMS / "pytorchs_tests.py"], ranks=3).succeed(deadline_s=300)
    ranks = [json.loads(path.read_text()) for path in job.folder.glob("outcomes-*.json")]
    by_test = {name: {outcomes[name] for outcomes in ranks} for name in ranks[0]}
    assert {name: each for name, each in by_test.items() if each - {"passed", "skipped"}} == {}
    assert list(by_test.values()).count({"passed"}) >= 189


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "env", "op"),
    [
        ("stall_under_torch", NEVER | {"TIMEOUT_S": "2"}, "allreduce"),
        pytest.param("stall_under_horovod", SHORT, "allreduce", marks=pytest.mark.repeat),
        pytest.param("stall_behind_gloo", SHORT | QUICK, "allreduce", marks=pytest.mark.repeat),
    ],
)
def test_a_stalled_rank_is_named(start, fault, env, op):
    report = assert_verdict(start([FAULTS, fault], ranks=3, env=env), "stalled", [1])
    assert (report["waiting"], report["collective"]["op"]) == ([0, 2], op)
    assert "in stall," in report["summary"]
    if fault == "stall_under_torch":  # whose own timeout raises, and is not caught
        assert "rank 1 stalled at step 4" in report["summary"]
        assert (report["collective"]["step"], report["waited_s"] >= 2) == (4, True)


@pytest.mark.repeat("core")
@pytest.mark.slow
@pytest.mark.core
def test_a_program_that_catches_its_timeout_goes_on(start):
    start([FAULTS, "timeouts_are_caught"], ranks=2, env=NEVER | QUICK).succeed()


@pytest.mark.repeat
@pytest.mark.slow
def test_a_rank_that_runs_out_of_batches_under_pytorchs_wrapper_is_named_at_once(start):
    assert_verdict(start([FAULTS, "exit_under_torch"], ranks=2, env=NEVER), "exited", [1])


@pytest.mark.repeat
@pytest.mark.slow
def test_the_backend_refuses_a_torch_that_would_hang(start):
    program = """
import ddp, torch
torch.__version__ = type(torch.__version__)("2.6.0+cpu")
ddp.torch_backend.init_process_group()
"""
    job = start(["-c", program], ranks=2, env=QUICK).finish()
    assert job.returncode != 0
    assert job.output.count("needs torch 2.7 or later, not 2.6.0") == 1, job.output


@pytest.mark.slow
def test_a_groups_own_timeout_spares_a_slow_rank(start):
    start([FAULTS, "slow_within_a_groups_timeout"], ranks=2, env=SHORT | QUICK).succeed()


@pytest.mark.repeat
@pytest.mark.slow
def test_a_rank_that_waits_for_its_gpu_is_named_as_such(start):
    report = assert_verdict(start([FAULTS, "gpu_never_answers"], 2, env=SHORT), "stalled", [1])
    assert "rank 1 stalled waiting for its GPU" in report["summary"]
    assert "nvidia-smi" in report["advice"][0]


@pytest.mark.repeat
@pytest.mark.slow
def test_a_stuck_stage_is_named_with_the_transfers_that_wait_for_it(start):
    job = start([EXAMPLES / "pipeline.py", "--stick", 2], env={"DDP_HANG_TIMEOUT": "5"})
    report = assert_verdict(job, "stalled", [2])
    assert report["waiting"] == [0, 1, 3]
    assert re.search(r"Rank 3 waited .* recv from rank 2", job.output), job.output
    assert re.search(r"Rank 1 waited .* (recv from|send to) rank 2", job.output), job.output
