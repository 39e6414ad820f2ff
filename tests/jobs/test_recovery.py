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
