"""The library and the trainer on a GPU, which may be the simulated one."""

import json

import pytest
import torch
from safetensors.torch import load_file

from cases import case_names
from launching import PROGRAMS, QUICK_START, RANKS_MAY_SHARE_A_GPU
from sample_data import NOISY, assert_same
from tiers import repeats_but
from verdicts import assert_verdict

PATH_FAULTS = PROGRAMS / "path_faults.py"
ON_NCCL = RANKS_MAY_SHARE_A_GPU | {"DDP_DATA_PATH": "nccl"}


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["window", "mpi"])
@pytest.mark.parametrize("case", case_names("cuda_cases"))
def test_the_library_on_gpus_over_mpi(case_runs, case, variant):
    case_runs.check("cuda_cases", 2, f"{case}-{variant}", data_path="mpi")


@pytest.mark.gpu
@pytest.mark.parametrize("case", case_names("cuda_cases"))
def test_the_library_on_gpus_over_nccl(case_runs, case):
    case_runs.check("cuda_cases", 2, f"{case}-window", "-window", "nccl")


@pytest.mark.gpu
@pytest.mark.repeat
def test_auto_falls_back_with_one_message_where_ranks_share_a_gpu(start):
    job = start(["-m", "ddp.train", "--steps", 3], ranks=2, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert job.succeed().output.count("ranks 0 and 1 share a GPU") == 1


@pytest.mark.gpu
@pytest.mark.repeat
@pytest.mark.parametrize("blocking_wait", ["0", "1"])
@pytest.mark.parametrize(
    ("fault", "cause", "culprits"), [("kernel", "stalled", [1]), ("library", "transport", [])]
)
def test_a_hang_on_the_gpu_is_named_and_ended(start, fault, cause, culprits, blocking_wait):
    env = ON_NCCL | {"DDP_HANG_TIMEOUT": "2", "TORCH_NCCL_BLOCKING_WAIT": blocking_wait}
    assert_verdict(start([PATH_FAULTS, f"stuck_{fault}"], ranks=2, env=env), cause, culprits)


@pytest.mark.gpu
@pytest.mark.parametrize("data_path", repeats_but(["nccl", "mpi"], "nccl"))
def test_the_trainer_gives_the_cpus_weights_and_resumes(start, tmp_path, data_path):
    env = ON_NCCL | {"DDP_DATA_PATH": data_path}
    train = ["-m", "ddp.train", "--optimizer", "sgd", "--schedule", "constant", "--resume"]
    train += ["--warmup-steps", 0, "--clip-norm", 1]
    start([*train, "--steps", 20, "--device", "cpu", "--run-dir", "cpu"], ranks=2).succeed()
    for steps in (10, 20):
        job = start([*train, "--steps", steps, "--device", "cuda"], ranks=2, env=env)
        output = job.succeed().output
        assert "on cuda" in output
        assert ("data path NCCL" in output) == (data_path == "nccl")
    weights = [load_file(tmp_path / run / "model.safetensors") for run in ("run", "cpu")]
    # A GPU may multiply in TF32, which rounds each of the two factors by 2**-11.
    torch.testing.assert_close(*weights, rtol=0, atol=1e-3)


@pytest.mark.gpu
def test_the_trainer_names_a_stalled_rank_and_goes_on_from_the_backup(start, tmp_path):
    train = ["--", "python", "-m", "ddp.train", *NOISY, "--steps", 30]
    drill = ["--inject", "stall:rank=1,step=25", "--hang-timeout", 3, "--run-dir", "drill"]
    for options in (train, ["--max-restarts", 1, *train, *drill]):
        job = start(["run", "-n", 2, *options], ranks=0, program="ddp", env=ON_NCCL).succeed()
    assert json.loads((tmp_path / "drill/attempts/1/report.json").read_text())["culprits"] == [1]
    assert "on cuda" in job.output and "the backup in memory takes" in job.output
    assert_same(tmp_path / "drill", tmp_path / "run")


@pytest.mark.heavy
def test_asking_for_a_gpu_that_is_not_there_gets_one_message(start):
    env = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(QUICK_START)}
    job = start(["-m", "ddp.train", "--device", "cuda"], ranks=2, env=env).finish()
    assert (job.returncode, job.output.count("cannot use one")) == (2, 1), job.output
