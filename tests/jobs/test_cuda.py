"""GPUs. Most of these skip where there is none."""

import pytest
import torch
from safetensors.torch import load_file

from cases import case_names
from launching import QUICK_START
from torch_jobs import TORCH_FAULTS, watch
from verdicts import assert_verdict, lines_of, marked_line

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@needs_a_gpu
@pytest.mark.parametrize("path", ["window", "mpi"])
@pytest.mark.parametrize("case", case_names("cuda_cases"))
def test_the_library_on_gpus(case_runs, case, path):
    case_runs.check("cuda_cases", 2, f"{case}-{path}")


@needs_a_gpu
def test_the_trainer_gives_the_cpus_weights_and_resumes(start, tmp_path):
    train = ["-m", "ddp.train", "--optimizer", "sgd", "--schedule", "constant", "--resume"]
    train += ["--warmup-steps", 0]
    start([*train, "--steps", 20, "--device", "cpu", "--run-dir", "cpu"], ranks=2).succeed()
    for steps in (10, 20):
        assert "on cuda" in start([*train, "--steps", steps], ranks=2).succeed().output
    weights = [load_file(tmp_path / run / "model.safetensors") for run in ("run", "cpu")]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-3)


@needs_a_gpu
def test_ddp_watch_names_the_late_rank_while_the_others_wait_for_nccl(start):
    env = {"NCCL_SOCKET_IFNAME": "lo", "DDP_HANG_TIMEOUT": "10"}
    report = assert_verdict(watch(start, "waits_in_item", env=env), "stalled", [2])
    assert (report["waiting"], report["collective"]["op"]) == ([0, 1], "allreduce")
    assert marked_line("waits_in_item", TORCH_FAULTS) in lines_of(report["ranks"][2])


@pytest.mark.heavy
def test_asking_for_a_gpu_that_is_not_there_gets_one_message(start):
    env = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(QUICK_START)}
    job = start(["-m", "ddp.train", "--device", "cuda"], ranks=2, env=env).finish()
    assert (job.returncode, job.output.count("cannot use one")) == (2, 1), job.output
