"""`ddp watch` on jobs whose Python has nothing of ours, or cannot be reached at all."""

import platform
import sys

import pytest

from environments import DDP, environment_without_us
from launching import BIN, QUICK_START
from ports import store_options
from tiers import repeats_but
from torch_jobs import (
    EXPECTED,
    TORCH_FAULTS,
    assert_diagnosed,
    assert_expected,
    variables_for,
)
from verdicts import SHORT, assert_verdict

NO_COMPILER = {"MPICC": "absent"}
STALLS = """import sys, time
from mpi4py import MPI
import ddp, psutil
assert (ddp.WHOSE, psutil.WHOSE, "msgspec" in sys.modules) == ("theirs", "theirs", False)
MPI.COMM_WORLD.Barrier()
if MPI.COMM_WORLD.rank == 1:
    time.sleep(600)
MPI.COMM_WORLD.Barrier()
"""


def watch(start, *command, env):
    return start(["watch", "--", *command], ranks=0, env=env, program=DDP)


def torchrun(python, *program):
    return [python, "-m", "torch.distributed.run", "--nproc-per-node=3", *store_options(), *program]


def unreachable(*arguments):
    """torchrun's arguments for a program whose PYTHONPATH has been replaced."""
    return ["--no-python", "env", f"PYTHONPATH={QUICK_START}", sys.executable, *arguments]


@pytest.fixture
def stalls(tmp_path):
    """An mpi4py program with modules of its own that are named like ours."""
    for name in ("ddp", "psutil"):
        (tmp_path / f"{name}.py").write_text("WHOSE = 'theirs'")
    (tmp_path / "stalls.py").write_text(STALLS)
    return "stalls.py"


@pytest.mark.slow
@pytest.mark.versions
def test_a_torchrun_job_is_diagnosed(start, tmp_path):
    python = environment_without_us(tmp_path / "theirs", without=["mpi4py"], keeping=["psutil"])
    job = watch(
        start, *torchrun(python, TORCH_FAULTS, "other_size"), env=variables_for("other_size")
    )
    (host,) = assert_diagnosed(job, "other_size")["hosts"]
    assert host["versions"]["python"] == platform.python_version()
    assert host["versions"].keys() == {"python", "torch", "mpi-ddp"}


@pytest.mark.repeat("slow")
@pytest.mark.slow
@pytest.mark.pythons
def test_an_mpi4py_job_is_diagnosed_and_keeps_its_own_modules(start, tmp_path, stalls):
    python = environment_without_us(tmp_path / "theirs")
    env = SHORT | NO_COMPILER | {"MPI4PY_LIBMPI": str(BIN.parent / "lib")}
    job = watch(start, "mpirun", "-n", 2, python, stalls, env=env)
    report = assert_verdict(job, "stalled", [1])
    assert "stalls.py:7" in report["summary"]
    assert report["collective"]["seq"] == 2  # which only a journal knows


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", repeats_but(["blocked", "blocked_before_init", "stopped"], "blocked")
)
def test_ranks_that_cannot_be_reached_are_read_from_outside(start, name):
    job = watch(
        start, *torchrun(sys.executable, *unreachable(TORCH_FAULTS, name)), env=variables_for(name)
    )
    assert_expected(assert_verdict(job, *EXPECTED[name][:2]), name)
    assert ["PYTHONPATH was replaced" in line for line in job.warnings] == [True]


@pytest.mark.repeat
@pytest.mark.slow
def test_one_isolated_rank_among_watched_ones(start, stalls):
    isolated = [
        "-I",
        "-c",
        "from mpi4py import MPI; MPI.COMM_WORLD.Barrier(); MPI.COMM_WORLD.Barrier()",
    ]
    command = ["mpirun", "-n", 2, "python", stalls, ":", "-n", 1, "python", *isolated]
    job = watch(start, *command, env=SHORT | NO_COMPILER)
    assert "stalls.py:7" in assert_verdict(job, "stalled", [1])["summary"]
    assert "started with -I" in job.output
    assert "cancelled" not in job.output


@pytest.mark.repeat
@pytest.mark.slow
def test_ranks_that_cannot_start_a_sentinel_are_read_from_outside(start, tmp_path, stalls):
    python = environment_without_us(tmp_path / "theirs")
    env = SHORT | NO_COMPILER | {"MPI4PY_LIBMPI": str(BIN.parent / "lib")}
    job = watch(start, "mpirun", "-n", 2, "env", "DDP_PYTHON=/absent", python, stalls, env=env)
    assert "stalls.py:7" in assert_verdict(job, "stalled", [1])["summary"]


@pytest.mark.repeat
@pytest.mark.slow
def test_a_busy_rank_that_cannot_be_reached_outlasts_the_timeout(start):
    program = (
        "import os, torch.distributed as dist; dist.init_process_group('gloo')\n"
        "while dist.get_rank() == 1 and not os.path.exists('go'): sum(range(10**6))\n"
        "dist.barrier(); dist.destroy_process_group()"
    )
    env = {"DDP_HANG_TIMEOUT": "8", "GLOO_SOCKET_IFNAME": "lo"}
    job = watch(start, *torchrun(sys.executable, *unreachable("-c", program)), env=env)
    job.wait_until(lambda: "rank 1 is late" in job.output)  # which comes after 15 s
    (job.folder / "go").touch()
    job.succeed()
