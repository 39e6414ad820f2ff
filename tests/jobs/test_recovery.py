"""Under `ddp run`, a failure costs a step at most, and changes no weight."""

import json
import signal

import psutil
import pytest

from launching import PROGRAMS, QUICK
from sample_data import NOISY, assert_same, steps_so_far
from verdicts import FAULTS, journal_folders_of, running_ranks

KILLS = PROGRAMS / "kills.py"
TRAIN = ["python", "-m", "ddp.train", *NOISY]


def ddp_run(start, restarts, *arguments, env=None, ranks=2):
    options = ["run", "-n", ranks, "--max-restarts", restarts]
    return start([*options, *arguments], ranks=0, program="ddp", env=QUICK | (env or {}))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("loop", "kills"),
    [
        ("trainer", 5),
        pytest.param("own", 5, marks=pytest.mark.repeat),
        pytest.param("trainer", 20, marks=pytest.mark.repeat),
        pytest.param("own", 20, marks=pytest.mark.repeat),
    ],
)
def test_kills_in_backward_update_save_and_recovery_change_nothing(start, tmp_path, loop, kills):
    epochs = kills + 1  # of 7 steps
    program = ["python", KILLS, epochs]
    if loop == "trainer":
        program = [*TRAIN, "--model", f"{KILLS}:model", "--checkpoint-every", 5, "--epochs", epochs]
    calm = {"TEST_KILLS": "0", "DDP_RUN_DIR": "calm"}
    ddp_run(start, 0, "--backup", "off", "--", *program, env=calm).succeed()
    (tmp_path / "steps.log").unlink()
    job = ddp_run(start, kills, "--", *program, env={"TEST_KILLS": str(kills)}).succeed(400)
    assert f"restart {kills} of {kills}" in job.output
    assert journal_folders_of(job) == []
    steps = [int(step) for step in (tmp_path / "steps.log").read_text().split()]
    assert steps == sorted(steps)  # so no restart went back by more than one
    assert set(steps) == set(range(1, 7 * epochs + 1))
    if loop == "trainer":
        assert_same(job.run_dir, tmp_path / "calm")
    else:  # each rank has buffers of its own
        for name in ("model-0.safetensors", "model-1.safetensors"):
            assert (job.run_dir / name).read_bytes() == (tmp_path / "calm" / name).read_bytes()


@pytest.mark.repeat
@pytest.mark.slow
def test_a_stall_loses_no_step_with_no_checkpoint_due(start, tmp_path):
    train = [*TRAIN, "--steps", 30]
    drill = ["--inject", "stall:rank=2,step=25", "--hang-timeout", 3, "--run-dir", "drill"]
    ddp_run(start, 0, "--", *train, ranks=3).succeed()
    job = ddp_run(start, 1, "--", *train, *drill, ranks=3)
    assert "after step 24" in job.succeed().output
    assert "the backup in memory takes" in job.output
    assert_same(tmp_path / "drill", tmp_path / "run")
    assert json.loads((tmp_path / "drill/attempts/1/report.json").read_text())["culprits"] == [2]
    assert not (tmp_path / "drill/report.json").exists()


@pytest.mark.slow
def test_nothing_is_saved_from_a_job_whose_ranks_disagree(start):
    program = """
import ddp, torch
comm = ddp.init()
with ddp.Checkpoints({"state": {"number": 1}}, every_steps=2) as checkpoints:
    for _ in range(3):
        checkpoints.step()
    comm.allreduce(torch.zeros(1 + comm.rank))
"""
    job = ddp_run(start, 1, "--", "python", "-c", program).finish()
    assert job.report["cause"] == "mismatch"
    assert "the backup in memory takes" in job.output
    assert not (job.run_dir / "checkpoints/step-00000003").exists()


@pytest.mark.slow
def test_a_cancelled_job_keeps_its_latest_step(start):
    job = ddp_run(start, 0, "--", *TRAIN, "--steps", 10**6)
    job.wait_until(lambda: steps_so_far(job.run_dir) > 3)
    job.process.send_signal(signal.SIGINT)
    assert job.finish().returncode != 0
    (saved,) = job.run_dir.glob("checkpoints/step-*")
    assert steps_so_far(job.run_dir) - int(saved.name.removeprefix("step-")) in (0, 1)


def standbys_of(job):
    def waits(process):
        try:
            return process.name() == "ddp-standby"
        except psutil.Error:
            return False

    return list(filter(waits, job.processes()))


@pytest.mark.slow
@pytest.mark.parametrize("standby_dies", [False, pytest.param(True, marks=pytest.mark.repeat)])
def test_a_standby_waits_without_mpi_and_takes_over(start, tmp_path, standby_dies):
    job = ddp_run(start, 1, "--", "python", FAULTS, "healthy_until_told")
    victim = running_ranks(job, 2)[1]
    job.wait_until(lambda: len(standbys_of(job)) == 2)
    standbys = standbys_of(job)

    def used_s():
        return [sum(process.cpu_times()[:2]) for process in standbys]

    readings = [None]
    job.wait_until(lambda: readings.append(used_s()) or readings[-10:] == readings[-1:] * 10)
    assert not any("libmpi" in area.path for p in standbys for area in p.memory_maps())
    if standby_dies:
        standbys[0].kill()
        job.wait_until(lambda: not standbys_of(job))
    for path in tmp_path.glob("running-*"):
        path.unlink()
    victim.kill()
    assert (set(running_ranks(job, 2)) == set(standbys)) == (not standby_dies)
    (tmp_path / "go").touch()
    job.succeed()


RECORDING = """
import os
open(f"imports-{os.environ['RANK']}", "a").write(os.environ["DDP_RESTART_COUNT"])
progress = open("progress").read()
"""
BESIDE_A_STANDBY = """
import json, os, sys, time
from pathlib import Path
ready = "plain_library" in sys.modules
os.environ["SETTING"] = os.environ.get("SETTING", "") + "before"
import with_plugin, plain_library, recording
os.environ["SETTING"] = "after"
import ddp
comm = ddp.init()
found = [ready, plain_library.setting, recording.progress, os.environ["PYTHONPATH"], hash("a")]
found.append("" if comm.rank else sys.stdin.readline(3))
Path(f"found-{comm.rank}").write_text(json.dumps(found))
with ddp.Checkpoints({}):
    Path(f"running-{comm.rank}").write_text(str(os.getpid()))
    while os.environ["DDP_RESTART_COUNT"] == "0":
        comm.barrier()
        time.sleep(0.05)
"""


@pytest.mark.core
@pytest.mark.slow
def test_a_restart_runs_the_users_code_as_a_new_start_would(start, tmp_path):
    """Its standby has loaded the libraries, and none of the user's code, not even as a plugin."""
    packages, loaded = tmp_path / "site-packages", "open(f'loaded-{os.getpid()}', 'w')"
    sources = {"plain_library": f"import os; setting = os.environ['SETTING']; {loaded}"}
    for name, source in (sources | {"with_plugin": "import recording"}).items():
        (info := packages / f"{name}-1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "top_level.txt").write_text(name)
        (packages / f"{name}.py").write_text(source)
    texts = {"recording.py": RECORDING, "job.py": BESIDE_A_STANDBY, "progress": "old", "in": "a b"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    path = f"{packages}:{tmp_path}:{QUICK['PYTHONPATH']}"
    command = [
        "run",
        "-n",
        2,
        "--max-restarts",
        1,
        "-x",
        "DDP_RUN_DIR=mine",
        "--",
        "python",
        "job.py",
    ]
    env, from_a_file = {"PYTHONPATH": path, "PYTHONHASHSEED": None}, ["sh", "-c", '"$@" < in', "sh"]
    job = start(command, ranks=0, program="ddp", env=env, prefix=from_a_file)
    victim = running_ranks(job, 2)[1]
    job.wait_until(lambda: len(list(tmp_path.glob("loaded-*"))) == 4)
    assert (tmp_path / "imports-1").read_text() == "0"
    before = [json.loads((tmp_path / f"found-{rank}").read_text()) for rank in (0, 1)]
    (tmp_path / "progress").write_text("new")
    victim.kill()
    assert "starting from step 0" in job.succeed().output
    after = [json.loads((tmp_path / f"found-{rank}").read_text()) for rank in (0, 1)]
    seed = before[0][4]
    for found, ready, progress in ((before, False, "old"), (after, True, "new")):
        assert found == [[ready, "before", progress, path, seed, text] for text in ("a b", "")]
    assert (tmp_path / "mine/attempts/1/report.json").exists()
