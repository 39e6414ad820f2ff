"""`ddp attach` on jobs that span hosts, by PID and by SLURM job."""

import json
import sys

import pytest

from attaching import UNWATCHED, assert_progress, attach, source_lines, verdict_of
from launching import BIN
from slurm_cluster import Cluster
from verdicts import running_ranks

OVER_ETH1 = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl_tcp_if_include": "eth1",
    "GLOO_SOCKET_IFNAME": "eth1",
}


def black_hole(lab):
    for host in ("h1", "h2"):
        lab.drop_large_packets(host)


@pytest.mark.repeat
@pytest.mark.hosts
def test_a_link_that_loses_large_packets_is_told_from_one_that_works(lab, tmp_path):
    job = lab.mpirun(tmp_path, [UNWATCHED, "mpi", "large_messages"], OVER_ETH1, "h1:1,h2:1")
    running_ranks(job, 2)
    assert_progress(attach(tmp_path, job.process.pid, prefix=lab.on("h1")))
    black_hole(lab)
    report = verdict_of(attach(tmp_path, job.process.pid, prefix=lab.on("h1")), "transport", [])
    assert [rank["host"] for rank in report["ranks"]] == ["h1", "h2"]
    assert report["transport"]["blocked"]
    lab.run("h1", "nft flush ruleset")
    lab.run("h2", "nft flush ruleset")
    (tmp_path / "go").touch()
    job.succeed()


@pytest.mark.repeat
@pytest.mark.hosts
def test_one_host_of_two_shows_a_stuck_connection(lab, start, tmp_path):
    store = {"MASTER_ADDR": "h1", "MASTER_PORT": "29500", "WORLD_SIZE": "2"} | OVER_ETH1
    program = [UNWATCHED, "gloo", "large_messages"]
    jobs = [
        start(program, ranks=0, env=store | {"RANK": str(rank)}, prefix=lab.on(host))
        for rank, host in enumerate(("h1", "h2"))
    ]
    ranks = running_ranks(jobs[0], 2)
    black_hole(lab)
    # Which of the two was sending just then is a matter of chance.
    for rank in ranks:
        result = attach(tmp_path, rank.pid, prefix=lab.on("h3"))
        assert (result.returncode, result.report["culprits"]) == (1, []), result.output
        assert "Not seen: rank" in result.output
        if result.report["cause"] != "undecided":
            break
    assert "every rank that was seen" in verdict_of(result, "transport", [], "allreduce")["summary"]


@pytest.fixture(scope="module")
def running_cluster(namespaces):
    with Cluster(namespaces) as cluster:
        yield cluster


@pytest.fixture
def submit(running_cluster, lab, tmp_path):
    def submit_case(launcher, case, ranks):
        wrap = f"--wrap={launcher} {sys.executable} {UNWATCHED} mpi {case}"
        shape = ["--nodes=2", f"--ntasks={ranks}", "--time=5"]
        job = running_cluster.submit(tmp_path, "sbatch", *shape, wrap, env=OVER_ETH1)
        running_ranks(job, ranks)
        return job

    yield submit_case
    running_cluster.run("scancel", "--user=root")


def on_login_node(cluster, folder, *arguments, **options):
    return attach(folder, *arguments, prefix=cluster.lab.on("h3"), env=cluster.env, **options)


@pytest.mark.repeat
@pytest.mark.slurm
def test_a_stall_on_another_node_is_named_and_the_job_completes(running_cluster, submit, tmp_path):
    job = submit("srun --mpi=pmix", "stall", 3)
    result = on_login_node(running_cluster, tmp_path, "--job", job.id, wait_s=9)
    report = verdict_of(result, "stalled", [2], "allreduce")
    assert report["waited_s"] >= 9
    assert "on host h2" in report["summary"]
    assert "# wait_for_go" in source_lines(report, 2)
    # The tasks of srun are no children of it.
    sruns = [process for process in running_cluster.lab.processes("h1") if process.name() == "srun"]
    (srun,) = (process for process in sruns if process.parent() not in sruns)
    verdict_of(attach(tmp_path, srun.pid), "stalled", [2], "allreduce")
    assert (tmp_path / "attached" / "attempts" / "1" / "report.json").exists()
    (tmp_path / "go").touch()
    job.finish("COMPLETED")
    ended = on_login_node(running_cluster, tmp_path, "--job", job.id)
    assert ended.returncode == 2
    assert f"job {job.id}" in ended.stderr.lower()


@pytest.mark.repeat
@pytest.mark.slurm
def test_a_slow_rank_is_found_by_sampling_every_node(running_cluster, submit, tmp_path):
    job = submit("srun --mpi=pmix", "uneven_work", 3)
    result = on_login_node(running_cluster, tmp_path, "--job", job.id, "--sample", 8, "--json")
    (finding,) = json.loads(result.stdout)
    assert (finding["ranks"], finding["where"]["function"]) == ([0], "uneven_work")


@pytest.mark.slurm
def test_a_mismatch_under_mpirun_in_a_batch_job(running_cluster, submit, tmp_path):
    job = submit(f"{BIN / 'mpirun'} --bind-to none", "mismatch", 3)
    result = on_login_node(running_cluster, tmp_path, "--job", job.id)
    assert "# mpi barrier" in source_lines(verdict_of(result, "mismatch", [0], "allreduce"), 0)


@pytest.mark.repeat
@pytest.mark.slurm
def test_a_batch_job_makes_progress_until_its_link_fails(running_cluster, submit, lab, tmp_path):
    job = submit("srun --mpi=pmix", "large_messages", 2)
    assert_progress(on_login_node(running_cluster, tmp_path, "--job", job.id))
    black_hole(lab)
    result = on_login_node(running_cluster, tmp_path, "--job", job.id)
    assert verdict_of(result, "transport", [], "allreduce")["transport"]["blocked"]
