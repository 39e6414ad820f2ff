"""`ddp watch` and `ddp attach` on PyTorch's own NCCL, with three ranks that share a GPU."""

import pytest
import torch

from attaching import assert_progress, attach, source_lines, torchrun, verdict_of
from tiers import NO_GPU
from torch_jobs import EXPECTED, TORCH_FAULTS, assert_diagnosed, watch
from verdicts import assert_verdict, running_ranks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason=NO_GPU)

NCCL = {"TEST_BACKEND": "nccl", "NCCL_SOCKET_IFNAME": "lo"}
SHORT = NCCL | {"DDP_HANG_TIMEOUT": "5"}
_NOT_FOR_NCCL = ("blocked_before_init", "loader_worker", "waits_later")


@pytest.mark.parametrize("name", [name for name in EXPECTED if name not in _NOT_FOR_NCCL])
def test_a_fault_gets_its_rank_call_line_and_cause(start, name):
    env = SHORT if EXPECTED[name][-1]["DDP_HANG_TIMEOUT"] == "2" else NCCL
    assert_diagnosed(watch(start, name, env=env), name)


def test_the_others_wait_behind_pytorchs_wrapper(start):
    report = assert_verdict(watch(start, "stalls_in_training", env=SHORT), "stalled", [2])
    assert (report["waiting"], report["collective"]["op"]) == ([0, 1], "allreduce")


def test_a_stuck_kernel_is_its_ranks_stall(start):
    job = watch(start, "stuck_kernel", env=NCCL | {"DDP_HANG_TIMEOUT": "3"})
    assert "waiting for its GPU" in assert_verdict(job, "stalled", [1])["summary"]


@pytest.mark.alone
def test_a_healthy_job_is_spared(start):
    assert watch(start, "healthy_on_nccl", env=SHORT).succeed().warnings == []


def test_attach_names_a_stalled_rank(start, tmp_path):
    job = start([*torchrun(3), TORCH_FAULTS, "stalls_in_training"], ranks=0, env=NCCL)
    running_ranks(job)
    report = verdict_of(attach(tmp_path, job.process.pid), "stalled", [2])
    assert "# stalls_in_training" in source_lines(report, 2)


def test_attach_sees_progress(start, tmp_path):
    job = start([*torchrun(3), TORCH_FAULTS, "runs_until_told"], ranks=0, env=NCCL)
    running_ranks(job)
    assert_progress(attach(tmp_path, job.process.pid))
