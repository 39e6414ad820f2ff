"""torchrun on two hosts, each under a `ddp watch` of its own: ranks 0 and 1 on h1, rank 2 on h2."""

import pytest

from environments import environment_without_us
from launching import BIN, QUICK_START
from tiers import repeats_but
from torch_jobs import EXPECTED, TORCH_FAULTS, assert_expected, variables_for
from verdicts import assert_told_once, assert_verdict, running_ranks

pytestmark = pytest.mark.hosts


def on_two_hosts(lab, folder, name, env=None, python=()):
    env = variables_for(name, interface="eth1") | (env or {})
    if env["DDP_HANG_TIMEOUT"] == "2":
        env["DDP_HANG_TIMEOUT"] = "3"
    # Rank 0's host is given its address in another spelling.
    hosts = [("h1", 2, "10.71.2.1"), ("h2", 1, "h1")]
    jobs = []
    for number, (host, ranks, master) in enumerate(hosts):
        options = ["--nnodes=2", f"--node-rank={number}", f"--nproc-per-node={ranks}"]
        program = ["--no-python", *python, TORCH_FAULTS] if python else [TORCH_FAULTS]
        command = ["torchrun", *options, f"--master-addr={master}", *program, name]
        jobs.append(lab.ddp(folder, ["watch", "--", *command], env, host=host))
    return jobs


def report_of(lab, jobs):
    output, report = "".join(job.finish().output for job in jobs), jobs[0].report
    assert_told_once(output, report)
    assert all(job.returncode for job in jobs), output
    assert [rank["host"] for rank in report["ranks"]] == ["h1", "h1", "h2"], output
    assert lab.journal_folders() == []
    assert jobs[0].left_files == ["report.json"]
    return report


@pytest.mark.parametrize("name", repeats_but(EXPECTED, "blocked"))
def test_a_fault_on_two_hosts_gets_one_report(lab, tmp_path, name):
    assert_expected(report_of(lab, on_two_hosts(lab, tmp_path, name)), name)


@pytest.mark.repeat
def test_ranks_that_cannot_be_reached_on_two_hosts_get_one_report(lab, tmp_path):
    jobs = on_two_hosts(
        lab, tmp_path, "blocked", python=["env", f"PYTHONPATH={QUICK_START}", "python"]
    )
    assert_expected(report_of(lab, jobs), "blocked")


def test_a_link_that_swallows_packets_is_transport(lab, tmp_path):
    jobs = on_two_hosts(lab, tmp_path, "runs_until_told")
    running_ranks(jobs[0])
    lab.drop_large_packets("h2")
    report = report_of(lab, jobs)
    assert (report["cause"], report["culprits"]) == ("transport", [])
    assert "over Gloo" in report["summary"]
    assert "GLOO_SOCKET_IFNAME" in report["advice"][0]


@pytest.mark.repeat
def test_a_healthy_job_is_spared_and_leaves_nothing_with_no_run_folder_named(lab, tmp_path):
    env = {"DDP_RUN_DIR": None}
    for job in on_two_hosts(lab, tmp_path, "healthy", env):
        assert "ddp:" not in job.succeed().output
    assert lab.journal_folders() == []
    assert list(tmp_path.glob("runs/*")) == []


@pytest.mark.repeat
@pytest.mark.parametrize("options", [[], ["-I"]])
def test_mpirun_takes_the_watch_to_its_other_hosts(lab, tmp_path, options):
    python = environment_without_us(tmp_path / "theirs")
    env = {"MPICC": "absent", "MPI4PY_LIBMPI": str(BIN.parent / "lib")}
    program = "from mpi4py import MPI; import time; c = MPI.COMM_WORLD; time.sleep(600 * c.rank)"
    mpirun = (
        "mpirun -n 2 --map-by node -host h1:1,h2:1 --mca btl_tcp_if_include eth1 -x MPI4PY_LIBMPI"
    )
    command = [*mpirun.split(), python, *options, "-c", f"{program}; c.Barrier()"]
    job = lab.ddp(tmp_path, ["watch", "--hang-timeout", 3, "--", *command], env)
    report = assert_verdict(job, "stalled", [1])
    assert ("watched from outside" in job.output) == bool(options)
    assert report["ranks"][1]["host"] == "h2"
