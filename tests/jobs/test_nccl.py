"""`ddp watch` and `ddp attach` on PyTorch's own NCCL, with three ranks that share a GPU."""

import pytest

import nccl_jobs
import running_jobs
from attaching import assert_progress, attach, source_lines, torchrun, verdict_of
from ports import store_variables
from tiers import repeats_but
from torch_jobs import EXPECTED, TORCH_FAULTS, assert_diagnosed, watch
from verdicts import assert_verdict, running_ranks

pytestmark = pytest.mark.gpu

NCCL = {"TEST_BACKEND": "nccl", "NCCL_SOCKET_IFNAME": "lo"}
SHORT = NCCL | {"DDP_HANG_TIMEOUT": "5"}
# These depend on how Gloo waits, or nccl_faults.py has their like.
_NOT_FOR_NCCL = ("blocked_before_init", "loader_worker", "waits_later", "unwaited_send")
_NOT_FOR_NCCL += ("holds_the_gil", "own_timeout")


@pytest.mark.parametrize(
    "name", repeats_but([name for name in EXPECTED if name not in _NOT_FOR_NCCL], "extra_batch")
)
def test_a_fault_gets_the_verdict_that_it_gets_on_gloo(start, name):
    env = SHORT if EXPECTED[name][-1]["DDP_HANG_TIMEOUT"] == "2" else NCCL
    assert_diagnosed(watch(start, name, env=env), name)


_IN_CI = ("stuck_kernel-nccls", "misses_a_batch_that_connects-ours", "skips_new_group-ours")


@pytest.mark.parametrize("case", repeats_but(nccl_jobs.FAULTY, *_IN_CI))
def test_a_hang_has_the_same_culprit_whichever_timeout_ends_it(start, case):
    name = case.partition("-")[0]
    cause, culprits, op, _ = nccl_jobs.EXPECTED[name]
    report = assert_verdict(nccl_jobs.watch(start, case), cause, culprits)
    assert report["collective"]["op"] == op
    assert ("waiting for its GPU" in report["summary"]) == name.startswith("stuck_kernel")
    for culprit in culprits:
        assert name in [frame["function"] for frame in report["ranks"][culprit]["stack"]]


@pytest.mark.repeat
def test_a_stalled_rank_that_outlives_its_victims_has_its_line(start):
    """As under srun, nothing ends the other ranks when one dies."""
    ranks = f"for r in 0 1 2; do RANK=$r python {nccl_jobs.NCCL_FAULTS} busy & done; wait"
    env = nccl_jobs.SETTINGS["nccls_plain"] | {"WORLD_SIZE": "3", "NCCL_SOCKET_IFNAME": "lo"}
    env |= store_variables()
    job = start(["watch", "--", "sh", "-c", ranks], ranks=0, env=env, program="ddp")
    report = assert_verdict(job, "stalled", [1])
    assert "in busy" in report["summary"] and "timeout=" in report["advice"][-1]


@pytest.mark.parametrize("case", repeats_but(nccl_jobs.HEALTHY, "healthy-ours_blocking"))
def test_a_healthy_job_is_spared(start, case):
    assert nccl_jobs.watch(start, case).succeed().warnings == []


@pytest.mark.repeat
def test_attach_names_a_stalled_rank(start, tmp_path):
    job = start([*torchrun(3), TORCH_FAULTS, "stalls_in_training"], ranks=0, env=NCCL)
    running_ranks(job)
    report = verdict_of(attach(tmp_path, job.process.pid), "stalled", [2])
    assert "# stalls_in_training" in source_lines(report, 2)


@pytest.mark.repeat
def test_attach_sees_progress(start, tmp_path):
    job = start([*torchrun(3), TORCH_FAULTS, "runs_until_told"], ranks=0, env=NCCL)
    running_ranks(job)
    assert_progress(attach(tmp_path, job.process.pid))


def test_silent_errors_are_found_as_on_gloo(start):
    running_jobs.assert_silent_errors(running_jobs.watch(start, "silent_errors", NCCL))


@pytest.mark.alone
@pytest.mark.parametrize(
    "name", repeats_but(["slow_gpu", "slow_input", "slow_under_fsdp", "slow_behind_a_subgroup"])
)
def test_a_slow_gpu_is_told_from_a_slow_host(start, name):
    running_jobs.assert_slow(running_jobs.only_finding(running_jobs.watch(start, name, NCCL)), name)


@pytest.mark.alone
@pytest.mark.parametrize(
    "name", repeats_but(["host_runs_ahead", "input_behind_the_gpu", "look_alikes"])
)
def test_a_healthy_job_gets_no_finding_and_never_waits_for_us(start, name):
    assert running_jobs.findings_of(running_jobs.watch(start, name, NCCL).succeed()) == []
