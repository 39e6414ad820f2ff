"""The command that `ddp run` builds."""

import shlex
from pathlib import Path

import pytest

from ddp_launch import cores
from ddp_launch.run import command
from ddp_launch.run.command import Layout, build_command
from ddp_launch.run.job import JobSpec
from ddp_launch.run.placement import place
from ddp_watchdog.launch.commands import Launcher
from ddp_watchdog.launch.hosts import parse_hosts


@pytest.mark.parametrize(
    ("launcher", "expected"),
    [
        (Launcher("mpirun", "openmpi"), "--map-by ppr:1:socket --bind-to socket"),
        (Launcher("mpiexec", "hydra", "MPICH"), "-hosts a,b -ppn 2 -bind-to socket"),
        (Launcher("mpiexec", "hydra", "Intel MPI"), "I_MPI_PIN_DOMAIN=socket"),
        (
            Launcher("srun", "srun", "Open MPI"),
            "--mpi=pmix --kill-on-bad-exit=1 --cpu-bind=sockets",
        ),
    ],
)
def test_ranks_that_share_out_the_sockets_are_bound_to_them(monkeypatch, launcher, expected):
    monkeypatch.setattr(cores, "usable_domains", lambda kind: 2)
    assert expected in str(build_command(launcher, Layout(4, {"a": 2, "b": 2}), {}, ["x"]))
    assert "socket" not in str(build_command(launcher, Layout(2, {"a": 1, "b": 1}), {}, ["x"]))


@pytest.mark.parametrize("launcher", [Launcher("mpirun", "openmpi"), Launcher("mpiexec", "hydra")])
def test_the_numbers_of_slurms_gpus_stay_on_their_node_unless_asked_for(monkeypatch, launcher):
    def passes_them_on(*forward):
        words = build_command(launcher, Layout(2, {"a": 1, "b": 1}, "none", forward), {}, ["x"])
        everything = launcher.family == "hydra" and "-genvlist" not in words.arguments
        return everything or "CUDA_VISIBLE_DEVICES" in str(words)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    assert passes_them_on()
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert not passes_them_on()
    assert passes_them_on("CUDA_VISIBLE_DEVICES")


def test_ranks_fill_hosts_or_spread_over_them():
    hosts = parse_hosts(["a slots=4 max_slots=8", "b:4  # spare", "", "c", "c"], "file")
    assert place(7, hosts, None) == {"a": 3, "b": 2, "c": 2}
    assert place(4, hosts, 2) == {"a": 2, "b": 2}
    assert place(4, hosts, 2, left_out=["a"]) == {"b": 2, "c": 2}


def job_on(hosts, ranks, **more):
    launcher, hosts = Launcher("mpirun", "openmpi"), parse_hosts(hosts.split(), "hosts")
    return JobSpec(launcher, Layout(ranks), hosts, None, {}, ["x"], Path("run"), **more)


@pytest.mark.parametrize(("min_ranks", "expected"), [(None, [0, 0]), (3, [4, 0]), (1, [4, 2])])
def test_fewer_ranks_go_on_only_down_to_the_minimum(min_ranks, expected):
    job = job_on("a:2 b:2 c:2", 5, min_ranks=min_ranks)
    assert [job.ranks_without(lost) for lost in (["b"], ["a", "b"])] == expected


def test_ranks_that_move_are_told_how_they_lay_at_first():
    job = job_on("a b c", 6)
    assert job.command(["b"], [2, 2, 2]).variables["DDP_FIRST_PLACEMENT"] == "2,2,2"
    assert "DDP_FIRST_PLACEMENT" not in job.command(["b"], [3, 3]).variables


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-n 2", "Name the command"),
        ("-- true", "number of ranks"),
        ("-n 2 -- absent.py", "python absent.py"),
        ("-n 5 -H a:2,b:2 -- true", "room for 4 ranks"),
        ("-n 2 --hosts=-oProxy -- true", "NAME:RANKS"),
        ("-n 2 --launcher true -- true", "does not belong"),
        ("-n 2 -x NOT_SET_ANYWHERE -- true", "NAME=VALUE"),
        ("-n 2 --requeue -- true", "SLURM job"),
        ("-n 2 --min-ranks 3 -- true", "the job has 2 ranks"),
        ("-n 2 --min-ranks 1 --max-restarts 0 -- true", "Raise --max-restarts"),
        ("-n 5 --min-ranks 2 -H a:2,b:2 -- true", "room for 4 ranks"),
    ],
)
def test_bad_input_gets_a_message(ddp_main, arguments, words):
    result = ddp_main("run", "--dry-run", *arguments.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr


def test_a_dry_run_prints_a_command_that_a_shell_reads_back(ddp_main, tmp_path):
    options = ["-n", "5", "-H", "a,b:2", "--threads", "3", "-x", "NOTE=a b", "--run-dir", tmp_path]
    words = shlex.split(ddp_main("run", *options, "--dry-run", "--", "echo", "$x y").stdout)
    assert {"OMP_NUM_THREADS=3", "NOTE=a b", f"DDP_RUN_DIR={tmp_path}", "a:3,b:2"} <= set(words)
    assert {"NOTE", "DDP_RUN_DIR", "OMP_NUM_THREADS"} <= set(words)
    assert words[-1] == "$x y"
    assert list(tmp_path.iterdir()) == []


@pytest.fixture(autouse=True)
def open_mpi(monkeypatch):
    answers = {"-c": "Open MPI v5.0.11", "--version": "mpirun (Open MPI) 5.0.11"}
    monkeypatch.setattr(command, "output_of", lambda c: "" if "true" in c[0] else answers[c[1]])
