"""torchrun on two hosts, each under a `ddp watch` of its own: ranks 0 and 1 on h1, rank 2 on h2."""

import pytest

from ddp_watchdog.report.findings import load_times
from environments import environment_without_us
from launching import BIN, QUICK_START
from running_jobs import RUNNING_FAULTS, assert_silent_errors, findings_of, only_finding
from tiers import repeats_but
from torch_jobs import EXPECTED, TORCH_FAULTS, assert_expected, variables_for
from verdicts import assert_told_once, assert_verdict, running_ranks

pytestmark = pytest.mark.hosts


def on_two_hosts(lab, folder, name, env=None, python=(), script=TORCH_FAULTS):
    env = variables_for(name, interface="eth1") | (env or {})
    if env["DDP_HANG_TIMEOUT"] == "2":
        env["DDP_HANG_TIMEOUT"] = "3"
    # Rank 0's host is given its address in another spelling.
    hosts = [("h1", 2, "10.71.2.1"), ("h2", 1, "h1")]
    jobs = []
    for number, (host, ranks, master) in enumerate(hosts):
        options = ["--nnodes=2", f"--node-rank={number}", f"--nproc-per-node={ranks}"]
        program = ["--no-python", *python, script] if python else [script]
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


def running_on_two_hosts(lab, folder, name):
    return on_two_hosts(lab, folder, name, {"DDP_HANG_TIMEOUT": "300"}, script=RUNNING_FAULTS)


@pytest.mark.repeat
def test_silent_errors_are_found_across_hosts(lab, tmp_path):
    first, second = running_on_two_hosts(lab, tmp_path, "silent_errors_in_a_long_job")
    first.wait_until(lambda: first.output.count("ddp: warning") == 5)
    (tmp_path / "go").touch()
    assert_silent_errors(first)
    assert "ddp:" not in second.succeed().output


@pytest.mark.repeat
@pytest.mark.alone
def test_a_link_that_turns_slow_is_named_and_was_not_before(lab, tmp_path):
    first, _ = running_on_two_hosts(lab, tmp_path, "large_gradients")
    times = first.run_dir / "times" / "2.json"
    first.wait_until(lambda: times.exists() and len(load_times([first.run_dir])[2]) >= 10)
    assert findings_of(first) == []
    lab.slow_down("h2", "100mbit")
    finding = only_finding(first)
    assert (finding["why"], finding["ranks"]) == ("network", [])
    assert "Data from h2 to h1" in finding["summary"]
