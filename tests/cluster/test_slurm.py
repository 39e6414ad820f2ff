"""Batch jobs under a real SLURM with three nodes."""

import json
import re
from pathlib import Path

import pytest

from compiling import CASES, build
from environments import environment_without_us
from lab import HOSTS
from launching import PROGRAMS, QUICK_START
from sample_data import OWN, metrics
from slurm_cluster import Cluster
from tiers import repeats_but
from torch_jobs import TORCH_FAULTS, assert_expected, variables_for
from verdicts import FAULTS, assert_told_once, running_ranks

pytestmark = pytest.mark.slurm

SCRIPTS = Path(__file__).parents[2] / "slurm"
CONTAINER = {"CONTAINER": "bwrap --dev-bind / / --tmpfs /home"}
# Each rank that imports torch costs seconds, so the scripts get fewer than they ask for.
TWO_NODES = ["--nodes=2", "--ntasks-per-node=1"]


@pytest.fixture(scope="module")
def running_cluster(namespaces):
    with Cluster(namespaces) as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster, lab):
    yield running_cluster
    running_cluster.run("scancel", "--user=root")


def submit(cluster, folder, *arguments):
    return cluster.submit(folder, "ddp", "sbatch", "--submit", *arguments)


def report_of(cluster, job):
    return json.loads(cluster.run("ddp", "report", "--job", job.id, "--json"))


@pytest.mark.parametrize(
    ("script", "shape", "launcher", "words"),
    repeats_but(
        [
            ("one-node", ["--ntasks=2"], "", "2 on 1 host"),
            ("cpu-nodes", TWO_NODES, "mpirun", "2 on 2 hosts"),
            ("tcp", [], "srun", "TCP on eth1 (10.71.1.0/24), confirmed"),
            ("container", [], "srun", "TCP on eth1 (10.71.1.0/24), confirmed"),
        ],
        "tcp",
    ),
)
def test_a_script_trains(cluster, tmp_path, script, shape, launcher, words):
    command = ["sbatch", *shape, SCRIPTS / f"{script}.sh", "--steps", 5]
    job = cluster.submit(tmp_path, *command, env=CONTAINER | {"LAUNCHER": launcher})
    assert words in job.finish("COMPLETED").output
    assert sorted({path.name for path in job.run_dir.iterdir()} - {"times"}) == [
        "checkpoints",
        "metrics.jsonl",
        "model.safetensors",
        "preparation.json",
        "training.html",
    ]
    assert cluster.lab.journal_folders() == []


@pytest.mark.parametrize(
    ("launcher", "fault", "cause"),
    [
        pytest.param("srun", "blocked", "stalled", marks=pytest.mark.repeat),
        ("mpirun", "blocked", "stalled"),
        ("srun", "killed", "crashed"),
    ],
)
def test_a_fault_fails_the_job_with_its_verdict(cluster, tmp_path, launcher, fault, cause):
    env = {"LAUNCHER": launcher, "DDP_HANG_TIMEOUT": "3"}
    job = cluster.submit(tmp_path, "sbatch", SCRIPTS / "watch.sh", FAULTS, "rank-2", fault, env=env)
    report = report_of(cluster, job.finish("FAILED"))
    assert (report["cause"], report["culprits"]) == (cause, [2]), job.output
    assert_told_once(job.output, report)
    assert "on host h2" in report["summary"]
    assert (
        f"the job failed ({cause}, rank 2)" in job.output.partition("In short")[0].splitlines()[-1]
    )
    assert cluster.lab.journal_folders() == []


@pytest.mark.parametrize(
    ("name", "prefix"),
    repeats_but(
        [("blocked_before_init", ""), ("raises", ""), ("blocked", f"env PYTHONPATH={QUICK_START}")],
        "blocked_before_init",
    ),
)
def test_ddp_watch_diagnoses_torch_distributed_under_srun(cluster, tmp_path, name, prefix):
    python = environment_without_us(tmp_path / "theirs", without=["mpi4py"], keeping=["psutil"])
    env = variables_for(name, "eth1") | {"MASTER_ADDR": "h1", "MASTER_PORT": "29500"}
    wrap = f"--wrap=ddp watch -- srun --mpi=none {prefix} {python} {TORCH_FAULTS} {name}"
    job = cluster.submit(tmp_path, "sbatch", "--nodes=2", "--ntasks=3", wrap, env=env)
    report = report_of(cluster, job.finish("FAILED"))
    assert_expected(report, name)
    assert_told_once(job.output, report)
    assert cluster.lab.journal_folders() == []


def test_journals_give_the_verdict_when_slurm_kills_the_sentinels(cluster, tmp_path):
    job = cluster.submit(tmp_path, "sbatch", SCRIPTS / "watch.sh", FAULTS, "healthy_until_told")
    ranks = running_ranks(job, 4)
    sentinels = [p for p in cluster.leftovers() if "ddp_watchdog.monitor.sentinel" in p.cmdline()]
    # As with proctrack/cgroup, which this SLURM cannot use.
    for sentinel in sentinels:
        sentinel.suspend()
    ranks[3].kill()
    job.wait_until(lambda: not any(rank.is_running() for rank in ranks))
    for sentinel in sentinels:
        sentinel.kill()
    job.finish("FAILED")
    # Read from the file, since `ddp report` would make the report itself if `ddp run` had not.
    report = json.loads((job.run_dir / "report.json").read_text())
    assert (report["cause"], report["culprits"]) == ("crashed", [3]), job.output
    # The kill lands inside a call or between two, and the summary names the line in either case.
    assert "on host h2" in report["summary"]
    assert "in healthy_until_told" in report["summary"]
    assert_told_once(job.output, report)
    assert cluster.lab.journal_folders() == []


def test_srun_without_an_mpi_plugin_is_refused(cluster, tmp_path):
    wrap = "--wrap=srun --mpi=none python -m ddp.train"
    job = cluster.submit(tmp_path, "sbatch", *TWO_NODES, wrap).finish("FAILED")
    assert job.output.count("each rank believes that it is alone") == 1


OWN_LOOP = """
import os, time
import ddp, psutil
comm = ddp.init()
place = {"offset": 100 * comm.rank}
with ddp.Checkpoints({"place": place}) as checkpoints:
    for _ in range(3):
        if comm.rank and checkpoints.steps == 2 and os.environ["DDP_RESTART_COUNT"] == "0":
            while len(waiting := [p for p in psutil.process_iter(["name", "cwd"])
                                  if p.info == {"name": "ddp-standby", "cwd": os.getcwd()}]) < 2:
                time.sleep(0.1)
            print("waiting", *(p.pid for p in waiting), flush=True)
            os.kill(os.getpid(), 9)
        place["offset"] += 1
        checkpoints.step()
print(f"rank {comm.rank} at {place['offset']} in {os.getpid()}", flush=True)
"""


@pytest.mark.repeat
def test_a_standby_takes_over_under_srun_and_the_same_submission_resumes(cluster, tmp_path):
    (tmp_path / "loop.py").write_text(OWN_LOOP)
    command = ["-N", 2, "--", "python", "loop.py"]
    output = submit(cluster, tmp_path, *command).finish("COMPLETED").output
    standbys = re.search(r"waiting (.*)", output)[1].split()
    assert re.search(r"rank 1 at 105 in (\d+)", output)[1] in standbys
    assert "rank 1 at 108" in submit(cluster, tmp_path, *command).finish("COMPLETED").output


@pytest.mark.repeat
def test_a_host_blamed_twice_is_left_out_and_arguments_arrive_unchanged(cluster, tmp_path):
    words = ["a b", "it's $HOME", "x\n#SBATCH --nodes=9"]
    program = (
        "import ddp.session as s, json, os, socket, sys; world = s.current_session().world\n"
        "if socket.gethostname() == 'h2': os.kill(os.getpid(), 9)\n"
        "world.barrier(); world.rank or print(json.dumps(sys.argv[1:]))"
    )
    options = ["-N", 2, "--spare-nodes", 1, "--name", 'a "b" #c\'', "--setup", "echo set up"]
    job = submit(cluster, tmp_path, *options, "--", "python", "-c", program, *words)
    assert json.dumps(words) in job.finish("COMPLETED").output
    assert "restart 2 of 2: crashed, so now without host h2" in job.output
    assert job.output.startswith("set up")
    assert cluster.run("squeue", "-h", "-t", "all", "-j", job.id, "-o", "%j") == 'a "b" #c\'\n'


@pytest.mark.parametrize(
    ("options", "hosts", "words"),
    [
        (["-N", 1, "-p", "whole", "--directive", "nodelist=h1"], ["h1"], "one on each node"),
        (["-N", 2, "-p", "whole", "--gpus", 2], ["h2", "h2", "h3", "h3"], "4 ranks: "),
        (["-N", 3, "-p", "whole"], ["h2", "h2", "h3", "h3", "h3"], "one for each GPU"),
    ],
)
def test_the_ranks_are_chosen_deliberately(cluster, tmp_path, options, hosts, words):
    job = submit(cluster, tmp_path, *options, "--", "hostname").finish("COMPLETED")
    assert sorted(line for line in job.output.splitlines() if line in HOSTS) == hosts
    assert words in job.output


@pytest.mark.repeat
def test_a_heterogeneous_job_is_refused(cluster, tmp_path):
    job = cluster.submit(tmp_path, "sbatch", "-N1", ":", "-N1", "--wrap=ddp run -- hostname")
    job.wait_until(lambda: "heterogeneous" in job.output)
    job.wait_until(lambda: not cluster.run("squeue", "-h"))
    assert not set(HOSTS) & set(job.output.splitlines())


def steps(job):
    return len(metrics(job.run_dir, "train")) if (job.run_dir / "metrics.jsonl").exists() else 0


@pytest.mark.repeat
def test_a_job_requeues_before_its_time_limit_and_on_preemption_and_completes(cluster, tmp_path):
    # This much warning of a two-minute limit comes at SLURM's next look, within 30 s.
    options = ["-N", 2, "-t", 2, "--directive", "signal=B:USR1@115"]
    train = ["python", "-m", "ddp.train", "--steps", 300, "--workers", 1]
    train += ["--data", f"{OWN}:SlowUntilSecondRequeue", "--batch-size", 4]
    job = submit(cluster, tmp_path, *options, "--", *train)
    job.wait_until(lambda: "requeueing" in job.output)
    assert "stopped by SIGUSR1" in job.output
    job.wait_until(lambda: job.field("JobState") == "PENDING")
    cluster.run("scontrol", "update", f"job={job.id}", "TimeLimit=30")
    before = steps(job)
    job.wait_until(lambda: steps(job) > before + 5)
    cluster.run("scancel", "--signal=TERM", job.id)  # as the start of a preemption's grace time
    job.wait_until(lambda: job.output.count("requeueing") == 2)
    assert "stopped by SIGTERM" in job.output
    job.wait_until(lambda: "Trained" in job.output, 150)
    assert job.finish("COMPLETED").field("Restarts") == "2"
    assert [row["step"] for row in metrics(job.run_dir, "train")] == list(range(1, 301))
    assert not (job.run_dir / "report.json").exists()


@pytest.mark.parametrize("launcher", repeats_but(["srun", "mpirun"], "srun"))
def test_scancel_leaves_nothing_and_the_report_says_who_was_late(cluster, tmp_path, launcher):
    options = ["-N", 2, "--tasks-per-node", 2, "--launcher", launcher, "--hang-timeout", 0]
    job = submit(cluster, tmp_path, *options, "--", "python", FAULTS, "rank-2", "waits_for_a_go")
    job.wait_until(
        lambda: (
            [int(n.read_text() or 0) > 3 for n in cluster.lab.memory.glob("*/*/silence")]
            == [True] * 2
        )
    )
    cluster.run("scancel", job.id)
    report = report_of(cluster, job.finish("CANCELLED"))
    assert (report["cause"], report["culprits"]) == ("cancelled", []), job.output
    assert "rank 2 was late" in " ".join(report["evidence"])
    assert job.field("Restarts") == "0"
    assert cluster.lab.journal_folders() == []


@pytest.mark.repeat
def test_a_c_program_is_watched_under_srun(cluster, tmp_path):
    watch = f"ddp watch --run-dir run --hang-timeout 2 -- srun --mpi=pmix {build(tmp_path, '-g')}"
    shape = ["--nodes=2", "--ntasks=3", "--wrap", f"{watch} blocked"]
    env = {"OMPI_MCA_btl_tcp_if_include": "eth1"}  # or MPI tries the nodes' docker0
    job = cluster.submit(tmp_path, "sbatch", *shape, env=env).finish("FAILED")
    report = json.loads((tmp_path / "run" / "report.json").read_text())
    assert (report["cause"], report["culprits"]) == ("stalled", [2]), job.output
    assert f"plain_mpi.c:{CASES['blocked'].lines[0]} in blocked, on host h2" in report["summary"]
    assert_told_once(job.output, report)
    assert cluster.lab.journal_folders() == []


@pytest.mark.repeat
@pytest.mark.parametrize("is_marked_down", [False, True])
@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
def test_a_job_goes_on_without_a_node_that_is_lost(cluster, tmp_path, launcher, is_marked_down):
    """SLURM itself marks a silent node as down only after five minutes."""
    options = [
        "-N",
        3,
        "--min-ranks",
        2,
        "--launcher",
        launcher,
        "--setup",
        "export TEST_STEPS=log",
    ]
    train = ["-m", "ddp.train", "--model", f"{PROGRAMS}/lost_hosts.py:plain_model", "--steps", 60]
    (tmp_path / "log.slow").touch()
    job = submit(cluster, tmp_path, *options, "--", "python", *train)
    job.wait_until(lambda: steps(job) > 20)
    with cluster.without("h2"):
        if is_marked_down:
            cluster.run("scontrol", "update", "nodename=h2", "state=down", "reason=lost")
        job.wait_until(lambda: "Trained" in job.output or "the job failed" in job.output)
        job.wait_until(lambda: job.field("JobState") != "RUNNING")
        assert (job.field("ExitCode"), job.field("Restarts")) == ("0:0", "0"), job.output
    assert "2 on 2 hosts (h1, h3)" in job.output
    assert [row["step"] for row in metrics(job.run_dir, "train")] == list(range(1, 61))
    assert len((tmp_path / "log").read_text().splitlines()) <= 62
