"""`ddp run` when a whole host is lost, is only cut off for a while, or comes back late."""

import contextlib
import json
import random
import signal
import time

import pytest

from launching import PROGRAMS, QUICK
from remote_logins import RemoteLogins
from sample_data import OWN, STEADY, assert_same

pytestmark = pytest.mark.hosts

PROGRAM = PROGRAMS / "lost_hosts.py"
STEPS = 40
TRAIN = ["-m", "ddp.train", *STEADY, "--steps", STEPS]
NOISY = [*TRAIN, "--model", f"{PROGRAM}:model", "--data", f"{OWN}:NoisyPoints"]
NOISY += ["--val-fraction", 0.25, "--batch-size", 14]
PLAIN = [*TRAIN, "--model", f"{PROGRAM}:plain_model", "--optimizer", "sgd"]
OWN_LOOP = [PROGRAM, STEPS]


class Runs:
    """Starts jobs from h1, and does things to their hosts."""

    def __init__(self, lab, folder):
        self.lab, self.folder = lab, folder
        self.logins = RemoteLogins(lab, folder)
        self.log, self.slow = folder / "steps", folder / "steps.slow"

    def start(self, options, program, **env):
        self.log.write_text("")
        self.slow.touch()
        env = QUICK | self.logins.variables | {"TEST_STEPS": str(self.log)} | env
        command = [
            "run",
            "-x",
            "TEST_STEPS",
            "--backup",
            "every-step",
            *options,
            "--",
            "python",
            *program,
        ]
        self.job = self.lab.ddp(self.folder, command, env)
        return self.job

    def calm(self, options, program):
        """Return the run folder of an undisturbed run."""
        job = self.start([*options, "--backup", "off"], program, DDP_RUN_DIR="calm")
        self.slow.unlink()
        job.succeed()
        return self.folder / "calm"

    def steps(self):
        return len(self.log.read_text().splitlines())

    def wait_for_step(self, step):
        self.job.wait_until(lambda: self.steps() >= step)

    def lose(self, host, is_noticed=False):
        """If the loss `is_noticed`, the launcher sees its logins to that host end."""
        self.lab.set_links(host, "down") if is_noticed else self.logins.cut_off(host)
        self.lab.signal(host, signal.SIGSTOP)  # so that none of its processes sees another die
        self.lab.signal(host, signal.SIGKILL)

    def kill_rank(self, host):
        next(p for p in self.lab.processes(host) if is_a_live_rank(p)).kill()

    def succeed(self):
        self.slow.unlink(missing_ok=True)
        return self.job.succeed()


def is_a_live_rank(process):
    with contextlib.suppress(Exception):
        is_python = process.name().startswith("python") and "ddp_" not in str(process.cmdline())
        return is_python and "RANK" in process.environ()


@pytest.fixture
def runs(lab, tmp_path):
    runs = Runs(lab, tmp_path)
    yield runs
    runs.logins.close()


def first_report(job):
    report = json.loads((job.run_dir / "attempts/1/report.json").read_text())
    return report["cause"], report["culprits"]


def assert_same_bytes(first, second, name="model.safetensors"):
    assert (first / name).read_bytes() == (second / name).read_bytes()


def test_rank_0s_host_vanishes_with_the_only_run_folder(runs, lab):
    """Its rank moves in beside the others, and still every sum has the same order."""
    options = ["-n", 3, "-H", "h2,h3,h1", "--max-restarts", 1, "--no-standby"]
    calm = runs.calm(options, NOISY)
    lab.unshare(runs.folder / "run")
    job = runs.start(options, NOISY, DDP_HOST_TIMEOUT="6")
    runs.wait_for_step(15)
    runs.lose("h2")
    runs.succeed()
    assert first_report(job) == ("unreachable", [0])
    assert "3 on 2 hosts (h3, h1)" in job.output
    assert runs.steps() <= STEPS + 2
    assert_same(job.run_dir, calm)
    assert_same_bytes(job.run_dir, calm, "best.safetensors")


@pytest.mark.repeat
@pytest.mark.parametrize("hosts", ["h1:3,h2:3,h3:3", "h1,h2"])
def test_the_ranks_of_one_host_may_end_up_on_two_or_all_on_one(runs, hosts):
    options = ["-n", 6 if "h3" in hosts else 4, "-H", hosts, "--max-restarts", 1, "--no-standby"]
    calm = runs.calm(options, OWN_LOOP)
    job = runs.start(options, OWN_LOOP)
    runs.wait_for_step(10)
    runs.lose("h2", is_noticed=True)
    runs.succeed()
    assert runs.steps() <= STEPS + 2
    assert_same_bytes(job.run_dir, calm)


@pytest.mark.repeat
def test_fewer_ranks_go_on_with_the_same_training(runs):
    calm = runs.calm(["-n", 1], PLAIN)
    job = runs.start(["-n", 3, "-H", "h1:1,h2:1,h3:1", "--min-ranks", 1], PLAIN)
    for step, host in ((10, "h3"), (20, "h2")):
        runs.wait_for_step(step)
        runs.lose(host)
    runs.succeed()
    assert "going on with 2 of 3 ranks" in job.output and "with 1 of 3 ranks" in job.output
    assert runs.steps() <= STEPS + 4
    assert_same(job.run_dir, calm, tolerance=1e-5)


@pytest.mark.repeat
def test_state_that_fewer_ranks_cannot_take_over_is_refused_by_name(runs):
    job = runs.start(["-n", 2, "-H", "h1:1,h2:1", "--min-ranks", 1], OWN_LOOP)
    runs.wait_for_step(10)
    runs.lose("h2", is_noticed=True)
    assert job.finish().returncode != 0
    assert "Each rank has its own own/drawn" in job.output
    assert list(job.run_dir.glob("checkpoints/step-*"))


@pytest.mark.repeat
def test_the_loss_of_a_host_and_its_partner_falls_back_on_the_checkpoint(runs):
    options = ["-n", 3, "-H", "h1,h2,h3", "--max-restarts", 1]
    calm = runs.calm(options, NOISY)
    job = runs.start(options, [*NOISY, "--checkpoint-every", 10])
    job.wait_until(lambda: any(job.run_dir.glob("checkpoints/step-*")))
    runs.lose("h2"), runs.lose("h3")
    runs.succeed()
    assert first_report(job) == ("unreachable", [1, 2])
    assert "no memory holds the state of rank 1 any more, so the last checkpoint" in job.output
    assert_same(job.run_dir, calm)


@pytest.mark.repeat
def test_a_host_that_is_away_for_a_few_seconds_is_kept(runs, lab):
    job = runs.start(["-n", 3, "-H", "h1,h2,h3", "--max-restarts", 1], NOISY)
    runs.wait_for_step(5)
    runs.logins.cut_off("h2")
    time.sleep(5)
    runs.logins.reconnect("h2")
    runs.wait_for_step(runs.steps() + 5)
    lab.signal("h3", signal.SIGSTOP)
    time.sleep(8)
    lab.signal("h3", signal.SIGCONT)
    runs.succeed()
    assert runs.steps() == STEPS and "restart" not in job.output


@pytest.mark.repeat
@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_a_healthy_job_outlives_a_helper(runs, lab, number):
    lab.unshare(runs.folder / "run")  # so that the host's sentinel falls silent too
    job = runs.start(["-n", 2, "-H", "h1,h2"], [*NOISY, "--steps", 90], DDP_HOST_TIMEOUT="4")
    runs.wait_for_step(5)
    (helper,) = [process for process in lab.processes("h2") if process.name() == "ddp-helper"]
    helper.send_signal(number)
    runs.wait_for_step(80)
    lab.signal("h2", signal.SIGCONT)
    assert "unreachable" not in runs.succeed().output and "restart" not in job.output


@pytest.mark.repeat
def test_a_host_that_comes_back_late_writes_nothing(runs, lab):
    options = ["-n", 2, "-H", "h2,h3,h1", "--ranks-per-host", 1, "--max-restarts", 1]
    job = runs.start(options, [*NOISY, "--checkpoint-every", 1])
    runs.wait_for_step(15)
    lab.signal("h2", signal.SIGSTOP)
    runs.slow.unlink()
    job.wait_until(lambda: job.process.poll() is not None)

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in job.run_dir.rglob("*")}

    before = contents()
    assert any(map(is_a_live_rank, lab.processes("h2")))
    lab.signal("h2", signal.SIGCONT)
    job.wait_until(lambda: not lab.processes("h2"))
    assert contents() == before
    assert_same(job.succeed().run_dir, runs.calm(options, NOISY))


@pytest.mark.repeat
@pytest.mark.parametrize("seed", range(20))
def test_a_loss_at_any_moment_ends_with_the_calm_runs_weights(runs, lab, seed, calm_runs):
    """On the slow link, a copy is on its way for most of the time."""
    chance = random.Random(seed)
    program = [NOISY, OWN_LOOP][seed % 2]
    options = ["-n", 3, "-H", chance.choice(["h1,h2,h3", "h2,h3,h1"]), "--max-restarts", 3]
    if seed % 2 not in calm_runs:
        calm_runs[seed % 2] = runs.calm(options, program)
    if chance.random() < 0.5:
        lab.unshare(runs.folder / "run")
    if seed % 4 < 2:
        lab.slow_down("h2", "300mbit"), lab.slow_down("h3", "300mbit")
    job = runs.start(options, program)
    runs.wait_for_step(chance.randint(4, 25))
    time.sleep(chance.uniform(0, 0.3))
    if seed % 3 == 0:  # the host is then lost during the restart
        runs.kill_rank(chance.choice(["h2", "h3"]))
        time.sleep(chance.uniform(0, 5))
    runs.lose(chance.choice(["h2", "h3"]), is_noticed=chance.random() < 0.5)
    runs.succeed()
    assert runs.steps() <= STEPS + 4
    assert_same_bytes(job.run_dir, calm_runs[seed % 2])


@pytest.fixture(scope="module")
def calm_runs():
    return {}
