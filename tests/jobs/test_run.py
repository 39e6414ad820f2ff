"""`ddp run`: the command that it builds, and what it does after a failure."""

import json
import shlex
import signal

import pytest

from ddp_launch import cores
from ddp_launch.run.command import Launcher, Layout, build_command
from ddp_launch.run.placement import parse_hosts, place
from ddp_launch.run.restarts import RestartPolicy
from launching import ddp_command
from verdicts import FAULTS, running_ranks, spools_of


def ddp_run(start, *arguments, restarts=2):
    options = ["-n", 3, "--max-restarts", restarts, "--hang-timeout", 1.5]
    return start(["run", *options, "--", "python", *arguments], ranks=0, program="ddp")


def causes(job):
    paths = [*sorted(job.run_dir.glob("attempts/*/report.json")), *job.run_dir.glob("report.json")]
    return [json.loads(path.read_text())["cause"] for path in paths]


@pytest.mark.core
@pytest.mark.parametrize(
    ("fault", "cause"), [("stalls_once", "stalled"), ("killed_once", "crashed")]
)
def test_it_restarts_after_a_stall_or_a_kill(start, fault, cause):
    job = ddp_run(start, FAULTS, "rank-1", fault).succeed()
    assert causes(job) == [cause]
    assert spools_of(job) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected", "words"),
    [
        ([FAULTS, "rank-1", "raises"], ["crashed"] * 2, "same exception"),
        ([FAULTS, "rank-1", "exits"], ["exited"], "same way"),
        (["-m", "ddp.train", "--lr", "x"], [], "options or input"),
    ],
)
def test_it_does_not_retry_what_will_fail_again(start, arguments, expected, words):
    job = ddp_run(start, *arguments, restarts=5).finish()
    assert job.returncode != 0
    assert causes(job) == expected
    assert words in job.output.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_job_and_leaves_nothing(start, number):
    job = ddp_run(start, FAULTS, "healthy_until_told")
    running_ranks(job)
    job.process.send_signal(number)
    assert job.finish().returncode != 0
    assert "restart" not in job.output
    assert spools_of(job) == []


def test_a_dry_run_prints_a_command_that_a_shell_reads_back(tmp_path):
    options = ["-n", "5", "-H", "a,b:2", "--threads", "3", "-x", "NOTE=a b", "--run-dir", tmp_path]
    words = shlex.split(ddp_command("run", *options, "--dry-run", "--", "echo", "$x y").stdout)
    assert {"OMP_NUM_THREADS=3", "NOTE=a b", f"DDP_RUN_DIR={tmp_path}", "a:3,b:2"} <= set(words)
    assert {"NOTE", "DDP_RUN_DIR", "OMP_NUM_THREADS"} <= set(words)
    assert words[-1] == "$x y"
    assert list(tmp_path.iterdir()) == []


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
    ],
)
def test_bad_input_gets_a_message(arguments, words):
    result = ddp_command("run", "--dry-run", *arguments.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr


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


def test_ranks_fill_hosts_or_spread_over_them():
    hosts = parse_hosts(["a slots=4 max_slots=8", "b:4  # spare", "", "c", "c"], "file")
    assert place(7, hosts, None) == {"a": 3, "b": 2, "c": 2}
    assert place(4, hosts, 2) == {"a": 2, "b": 2}
    assert place(4, hosts, 2, left_out=["a"]) == {"b": 2, "c": 2}


def report(cause, **route):
    transport = {"alternatives": [], "overruled_by": []} | route
    return {
        "cause": cause,
        "culprits": [0],
        "ranks": [{"rank": 0, "host": "a"}],
        "transport": transport,
    }


def test_each_network_is_tried_once():
    policy = RestartPolicy(lambda hosts: True)
    failure = report("transport", alternatives=[{"transport": "tcp", "iface": n} for n in "xy"])
    tried = [policy.after(failure, 1).restart and policy.choice.iface for _ in range(3)]
    assert tried == ["x", "y", False]


@pytest.mark.parametrize("enough", [True, False])
def test_a_host_blamed_twice_is_left_out_where_enough_remain(enough):
    policy = RestartPolicy(lambda hosts: enough)
    assert policy.after(report("stalled"), 1).restart
    assert policy.left_out == []
    assert policy.after(report("crashed"), 137).restart
    assert policy.left_out == ["a"] * enough
    assert policy.after(report("unreachable"), 1).restart == enough
