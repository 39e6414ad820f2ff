"""`ddp watch` as a wrapper: what it passes on, what it leaves alone, and what it refuses."""

import os
import signal
import subprocess
import sys

import pytest

from launching import BIN, PROGRAMS, QUICK, TIMED_START, job_environment
from torch_jobs import assert_diagnosed, watch
from verdicts import SHORT, assert_verdict


def run(folder, *arguments, env=None, **options):
    command, env = [BIN / "ddp", "watch", *arguments], job_environment() | (env or {})
    return subprocess.run(
        command, cwd=folder, env=env, capture_output=True, text=True, timeout=60, **options
    )


def test_input_output_arguments_and_status_pass_through_and_nothing_is_left(tmp_path):
    script = 'cat; echo "$1" >&2; exit 7'
    result = run(tmp_path, "--", "sh", "-c", script, "sh", "it's $HOME; --", input="typed")
    assert (result.returncode, result.stdout, result.stderr) == (7, "typed", "it's $HOME; --\n")
    assert list(tmp_path.iterdir()) == []


def test_a_python_that_is_no_rank_runs_the_users_sitecustomize_and_nothing_of_ours(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("own = True")
    program = (
        "import sitecustomize, sys; print(sitecustomize.own, sys.path, "
        "[name for name in sys.modules if name.startswith('ddp')])"
    )
    env = {"PYTHONPATH": str(tmp_path), "RANK": "0"}
    watched = run(tmp_path, "--", sys.executable, "-c", program, env=env)
    plain = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | env, text=True
    )
    assert watched.stdout == plain
    assert ["nothing was watched" in line for line in watched.stderr.splitlines()] == [True]


@pytest.mark.repeat
@pytest.mark.slow
def test_an_isolated_python_is_told_so_once(start):
    program = (
        "import os, time, torch.distributed as dist\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "while not os.path.exists('go'): time.sleep(0.1)"
    )
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    job = start(["watch", "--", "python", "-I", "-c", program], 0, env=env, program="ddp")
    job.wait_until(lambda: "Python was started with -I" in job.output)
    (job.folder / "go").touch()
    assert len(job.succeed().warnings) == 1


def test_a_signal_reaches_what_a_script_has_started(start):
    script = "sh -c 'trap \"echo told; exit\" TERM; echo ready; sleep 60 & wait'; echo went on"
    job = start(["watch", "--", "sh", "-c", script], ranks=0, program="ddp")
    job.wait_until(lambda: "ready" in job.output)
    job.process.terminate()
    assert job.finish(20).returncode == 128 + signal.SIGTERM
    assert job.output.split() == ["ready", "told"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Name the command"),
        (["--", "train.py"], "Write: python train.py"),
        (["--run-dir", "/dev/null/run", "--", "true"], "Give another --run-dir"),
        (["--hang-timeout", "soon", "--", "true"], "must be a number"),
    ],
)
def test_a_bad_call_is_refused(ddp_main, arguments, words):
    result = ddp_main("watch", *arguments)
    assert result.returncode == 2
    assert words in result.stderr


@pytest.mark.core
def test_a_verdict_on_mpi4py_fails_a_script_that_ignores_it(start):
    program = (
        "import os, time\n"
        "if os.getenv('OMPI_COMM_WORLD_RANK', os.getenv('PMI_RANK')) == '1': time.sleep(600)\n"
        "from mpi4py import MPI"
    )
    script = ["sh", "-c", 'mpirun -n 3 python -c "$0"; true', program]
    job = start(["watch", "--", *script], ranks=0, env=SHORT | TIMED_START, program="ddp")
    report = assert_verdict(job, "stalled", [1])
    assert (report["collective"]["op"], report["ranks"][1]["stack"][0]["line"]) == ("init", 2)


@pytest.mark.repeat
@pytest.mark.alone
@pytest.mark.slow
def test_the_trainer_runs_as_it_would_unwatched(start):
    command = ["mpirun", "-n", 2, "python", "-m", "ddp.train", "--steps", 3, "--transport", "tcp"]
    job = start(["watch", "--", *command, "--iface", "lo"], ranks=0, program="ddp").succeed()
    assert "TCP on lo" in job.output
    assert job.warnings == []


@pytest.mark.slow
def test_torch_distributed_needs_no_mpi_library(start):
    job = watch(start, "blocked", "fork", env={"MPI4PY_LIBMPI": "missing.so"})
    assert_diagnosed(job, "blocked")


@pytest.mark.repeat
@pytest.mark.slow
def test_a_gloo_subgroup_of_our_backend_is_journalled(start):
    job = start([PROGRAMS / "interface_faults.py", "other_dtype_on_gloo"], ranks=3, env=QUICK)
    assert_verdict(job, "mismatch", [1])
