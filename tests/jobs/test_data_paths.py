"""The path through NCCL or Gloo. Gloo runs all of its code but for the streams."""

import pytest

from cases import case_names
from launching import PROGRAMS, QUICK
from tiers import repeats_but
from verdicts import assert_verdict

FAULTS = PROGRAMS / "path_faults.py"
GLOO = QUICK | {"DDP_DATA_PATH": "gloo", "DDP_HANG_TIMEOUT": "2"}


@pytest.mark.heavy
@pytest.mark.parametrize("case", case_names("comm_cases"))
def test_collectives_are_exact(case_runs, case):
    case_runs.check("comm_cases", 3, case, data_path="gloo")


@pytest.mark.repeat
@pytest.mark.heavy
@pytest.mark.parametrize("case", case_names("gradient_cases"))
def test_gradients_equal_one_process(case_runs, case):
    case_runs.check("gradient_cases", 2, f"{case}-mpi", "-mpi", "gloo")


@pytest.mark.repeat
@pytest.mark.heavy
@pytest.mark.versions
@pytest.mark.parametrize("case", case_names("sharded_cases"))
def test_sharded_updates_equal_one_process(case_runs, case):
    case_runs.check("sharded_cases", 2, f"{case}-mpi", "-mpi", "gloo")


@pytest.mark.repeat
@pytest.mark.slow
def test_the_trainer_names_its_path_and_a_stalled_rank(start):
    drill = ["--data-path", "gloo", "--inject", "stall:rank=1,step=3", "--hang-timeout", 3]
    job = start(["-m", "ddp.train", *drill], ranks=2, env=QUICK)
    call = assert_verdict(job, "stalled", [1])["collective"]
    assert (call["label"], call["step"]) == ("bucket 0", 3)
    assert "data path Gloo" in job.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause", "culprits"),
    repeats_but(
        [
            ("stuck_library", "transport", []),
            ("killed", "crashed", [1]),
        ],
        "stuck_library",
    ),
)
def test_a_fault_past_the_argument_check_is_named(start, fault, cause, culprits):
    report = assert_verdict(start([FAULTS, fault], ranks=2, env=GLOO), cause, culprits)
    assert report["collective"]["label"] == "payload"


@pytest.mark.repeat
@pytest.mark.slow
def test_a_library_that_does_not_start_is_given_up(start):
    job = start([FAULTS, "never_starts"], ranks=2, env=GLOO).finish()
    assert job.returncode != 0
    assert "Gloo cannot be used: on rank" in job.report["summary"]
    assert "no answer in 1 s" in job.report["summary"]


@pytest.mark.slow
def test_a_nan_that_is_read_a_step_late_still_reaches_no_checkpoint(start):
    late = "import ddp; ddp.Batch; from ddp.train import __main__\n"
    late += "from ddp.train.run import losses\n"
    late += "losses.steps_of_lag = lambda _: 1; __main__.main()"
    options = ["--optimizer", "sgd", "--lr", 1e30, "--warmup-steps", 0, "--checkpoint-every", 1]
    job = start(["-c", late, *options], ranks=0, env=QUICK).finish()
    assert "at step 2. It began on rank 0" in job.output
    assert not any(job.run_dir.glob("checkpoints/step-00000002"))


@pytest.mark.heavy
def test_nccl_without_gpus_is_refused_once(start):
    env = QUICK | {"CUDA_VISIBLE_DEVICES": ""}
    job = start(["-m", "ddp.train", "--data-path", "nccl"], ranks=2, env=env).finish()
    assert (job.returncode, job.output.count("it has no GPU")) == (2, 1), job.output
