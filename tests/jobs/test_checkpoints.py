"""A resumed run is the run that was interrupted."""

import itertools
import json
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from cases import case_names
from ddp.checkpoint import lock
from ddp_watchdog.model.errors import UsageError
from launching import DEADLINE_S, QUICK, Job
from sample_data import NOISY, OWN, STEADY, assert_same, images, metrics, steps_so_far, train_many
from tolerances import SGD_ROUNDING

SAMPLE = Path(__file__).parents[1] / "samples" / "format-1"
PLAIN = [*STEADY, "--data", "plain.npz", "--optimizer", "sgd"]
# Each is run to step 12, and also to an earlier step and then on. An epoch of NOISY has 7.
INTERRUPTED = {
    "within an epoch": (NOISY, 9),
    "at an epoch's end": (NOISY, 7),
    "workers": ([*NOISY, "--workers", 2], 9),
    "stream": ([*NOISY, "--data", f"{OWN}:NoisyStream", "--workers", 1], 9),
    "own generators": ([*NOISY, "--data", f"{OWN}:drawn_points"], 9),
    "gloo, late": ([*NOISY, "--data-path", "gloo", "--checkpoint-every", 4], 9),
    "shared weights": ([*PLAIN, "--model", "cnn", "--optimizer", "adamw"], 5),
}
REFUSED = {
    "model": (["--model", "cnn"], "different model: the kind is mlp there and cnn here"),
    "shape": (["--data", "wider.npz"], "different model: network.1.weight is float32 [256, 64]"),
    "size": (["--data", "longer.npz"], "the number of samples is 11 there and 12 here"),
    "contents": (["--data", "relabelled.npz"], "different training set: the digest of the targets"),
    "batch": (["--batch-size", 4], "the batch size is 8 there and 4 here"),
    "optimizer": (["--optimizer", "adamw"], "the kind is SGD there and AdamW here"),
    "past": (["--steps", 3], "has reached step 6"),
    "init": (["--model", "cnn", "--init-from", "base"], "--init-from"),
}


def resumed(name, options, steps=12):
    return [*options, "--steps", steps, "--resume", "--run-dir", name]


def checkpoints(run_dir):
    return sorted(path.name for path in (run_dir / "checkpoints").iterdir())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, arrays = tmp_path_factory.mktemp("resume"), images()
    np.savez(folder / "plain.npz", **arrays)
    np.savez(folder / "wider.npz", **images(shape=(8, 9)))
    np.savez(folder / "longer.npz", **images(train=12))
    np.savez(folder / "relabelled.npz", **arrays | {"y_train": arrays["y_train"][::-1]})
    runs = {
        "base": resumed("base", [*PLAIN, "--checkpoint-every", 1], 6),
        "whole": resumed("whole", PLAIN),
    }
    for name, (options, step) in INTERRUPTED.items():
        runs[f"{name} whole"] = resumed(f"{name} whole", options)
        runs[f"{name} 1"], runs[f"{name} 2"] = resumed(name, options, step), resumed(name, options)
    assert train_many(folder, runs, ranks=2) == {}

    for name in ("three ranks", "flipped", "cut", "manifest", "all lost", "newer", "finished"):
        shutil.copytree(folder / "base", folder / name)
    newest = Path("checkpoints/step-00000006")
    with (folder / "flipped" / newest / "rank-1.safetensors").open("r+b") as file:
        file.seek(-9, 2)
        file.write(b"\xa5\x5a")
    (folder / "cut" / newest / "rank-0.safetensors").write_bytes(b"")
    for name, old, new in (
        ("manifest", '"step": 6', '"step": 7'),
        ("newer", '"format": 2', '"format": 9'),
    ):
        path = folder / name / newest / "checkpoint.json"
        path.write_text(path.read_text().replace(old, new))
    for path in (folder / "all lost").glob("checkpoints/*/SHA256SUMS"):
        path.unlink()
    shutil.copytree(SAMPLE / "checkpointed", folder / "format 1")
    shutil.copytree(SAMPLE / "restarted", folder / "whole folder")
    return folder


@pytest.fixture(scope="module")
def refusals(folder):
    before = contents(folder / "base")
    runs = {name: [*resumed("base", PLAIN), *case[0]] for name, case in REFUSED.items()}
    for name in ("three ranks", "flipped", "cut", "manifest", "all lost", "newer"):
        runs[name] = resumed(name, [*PLAIN, "--checkpoint-every", 2])
    runs["finished"] = resumed("finished", PLAIN, 6)
    runs["tuned"] = resumed("tuned", [*PLAIN, "--init-from", "base", "--lr", 1e-12], 1)
    sample = ["--data", SAMPLE / "data.npz", "--model", f"{OWN}:small", *STEADY]
    runs["format 1"], runs["format 1 whole"] = (resumed(n, sample) for n in ("format 1", "fresh"))
    runs["whole folder"] = resumed("whole folder", sample)
    refusals = train_many(folder, runs, ranks=3)
    assert contents(folder / "base") == before
    return refusals


@pytest.mark.parametrize("name", INTERRUPTED)
def test_a_resumed_run_has_the_same_weights_bit_for_bit(folder, name):
    assert_same(folder / name, folder / f"{name} whole")


def test_a_resumed_run_evaluates_on_the_samples_that_an_undisturbed_one_draws(folder):
    resumed, whole = (metrics(folder / f"own generators{end}", "test") for end in ("", " whole"))
    assert [(r["step"], r["loss"]) for r in resumed] == [(r["step"], r["loss"]) for r in whole]


def test_only_the_newest_few_are_kept(folder):
    assert checkpoints(folder / "base") == [f"step-0000000{step}" for step in (4, 5, 6)]
    subprocess.run(
        "sha256sum -c SHA256SUMS",
        shell=True,
        check=True,
        cwd=folder / "base/checkpoints/step-00000006",
    )


@pytest.mark.parametrize("name", ["three ranks", "flipped", "cut", "manifest", "all lost"])
def test_it_resumes_at_another_rank_count_and_past_damage(folder, refusals, name):
    assert_same(folder / name, folder / "whole", tolerance=SGD_ROUNDING)
    assert ("step-00000006" in checkpoints(folder / name)) == (name != "three ranks")
    warned = f"damaged checkpoint {folder / name}/checkpoints/step-00000006"
    assert any(warned in log.read_text() for log in folder.glob("output-*")) == (
        name != "three ranks"
    )


def test_a_finished_run_is_never_trained_over(folder, refusals):
    weights = (folder / "base/model.safetensors").read_bytes()
    assert (folder / "all lost/attempts/1/model.safetensors").read_bytes() == weights
    assert (folder / "finished/model.safetensors").read_bytes() == weights
    assert [row["step"] for row in metrics(folder / "finished", "test")] == [2, 4, 6]


@pytest.mark.parametrize("name", REFUSED)
def test_a_difference_is_refused_by_name(refusals, name):
    assert REFUSED[name][1] in refusals[name]


def test_a_later_format_is_refused_not_passed_over(refusals):
    assert "Upgrade" in refusals["newer"]


def test_init_from_starts_from_those_weights(folder, refusals):
    weights = [load_file(folder / run / "model.safetensors") for run in ("tuned", "base")]
    torch.testing.assert_close(*weights)


def test_a_format_1_checkpoint_resumes(folder, refusals):
    assert_same(folder / "format 1", folder / "fresh", tolerance=SGD_ROUNDING)
    assert metrics(folder / "format 1", "train")[0] == metrics(SAMPLE / "checkpointed", "train")[0]


def test_a_format_1_run_folder_goes_on_and_keeps_its_history(folder, refusals):
    assert_same(folder / "whole folder", folder / "fresh", tolerance=SGD_ROUNDING)
    for name in ("attempts/1/report.json", "trace.json"):
        kept, stored = folder / "whole folder" / name, SAMPLE / "restarted" / name
        assert kept.read_bytes() == stored.read_bytes()


@pytest.mark.heavy
@pytest.mark.parametrize("case", case_names("checkpoint_cases"))
def test_in_your_own_loop(case_runs, case):
    case_runs.check("checkpoint_cases", 2, case)


@pytest.mark.slow
def test_a_live_run_is_refused_and_a_signal_saves_and_stops_it(start):
    train = ["-m", "ddp.train", "--resume", "--steps", 10**6]
    job = start(train, ranks=2)
    job.wait_until(lambda: steps_so_far(job.run_dir))
    second = start(train, ranks=0).finish()
    assert second.returncode == 2
    assert "A live job" in second.output
    job.process.send_signal(signal.SIGUSR1)
    assert job.finish().returncode == 75
    assert checkpoints(job.run_dir) == [f"step-{steps_so_far(job.run_dir):08}"]
    assert job.left_files == [
        "checkpoints",
        "metrics.jsonl",
        "preparation.json",
    ]


def test_another_hosts_lock_holds_only_while_it_is_rewritten(tmp_path, monkeypatch):
    path, beats = lock.lock_path(tmp_path / "checkpoints"), itertools.count()

    def beat(_=None):
        path.write_text(json.dumps({"host": "elsewhere", "pid": 7, "beat": next(beats)}))

    beat()
    with monkeypatch.context() as patch:
        patch.setattr(lock.time, "sleep", beat)
        with pytest.raises(UsageError, match="pid 7 on host elsewhere"):
            lock.Lock(tmp_path / "checkpoints")
    monkeypatch.setattr(lock, "_WATCH_S", 0.5)
    lock.Lock(tmp_path / "checkpoints").release()
    assert not path.exists()


@pytest.mark.repeat
@pytest.mark.slow
def test_a_rank_that_never_reaches_a_step_still_obeys_sigterm(start):
    program = """
import ddp, time
from ddp.checkpoint import signals
signals._TO_REACH_A_STEP_S = 1
with ddp.Checkpoints({}):
    print("stuck", flush=True)
    time.sleep(600)
"""
    job = start(["-c", program], ranks=0)
    job.wait_until(lambda: "stuck" in job.output)
    job.process.terminate()
    assert job.finish(20).returncode == -signal.SIGKILL
    assert (job.report["cause"], job.report["culprits"]) == ("cancelled", [])


@pytest.mark.repeat
@pytest.mark.heavy
def test_a_full_disk_is_explained_and_leaves_the_last_checkpoint_good(start, tmp_path):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a mount namespace")
    (tmp_path / "run").mkdir()
    script = 'mount -t tmpfs -o size=1800k none run && "$@"; code=$?; cp -r run kept; exit $code'
    prefix = ["unshare", "--mount", "sh", "-c", script, "sh"]
    job = start(["-m", "ddp.train", "--checkpoint-every", 5], ranks=2, prefix=prefix).finish()
    assert job.returncode == 2
    assert job.output.count("Cannot write a checkpoint") == 1
    assert "No space left on device" in job.output
    assert checkpoints(tmp_path / "kept") == ["step-00000005"]
    last = tmp_path / "kept/checkpoints/step-00000005"
    subprocess.run(["sha256sum", "-c", "SHA256SUMS"], cwd=last, check=True)


@pytest.mark.heavy
@pytest.mark.repeat
def test_twenty_kills_change_nothing(start, tmp_path):
    chance, run_dir, steps, in_mid_write = random.Random(5), tmp_path / "killed", 150, 0
    options = [*NOISY, "--workers", 1, "--checkpoint-every", 2, "--steps", steps]
    train = ["-m", "ddp.train", *options, "--resume", "--run-dir", run_dir]
    for number in range(20):
        job = start(train, ranks=2, env=QUICK)
        job.wait_until(lambda job=job: "run folder" in job.output)
        victims, goal = job.processes(), steps_so_far(run_dir) + chance.randint(0, 5)
        deadline = time.monotonic() + DEADLINE_S
        while steps_so_far(run_dir) < goal or (
            number % 2 and not any(run_dir.glob("checkpoints/.step*/rank*"))
        ):
            assert time.monotonic() < deadline, job.output
        time.sleep(0 if number % 2 else chance.random() / 50)
        for victim in victims:
            victim.kill() if victim.is_running() else None
        job.kill()
        in_mid_write += any(run_dir.glob("checkpoints/.step*"))
        if steps_so_far(run_dir) > steps - 30:
            pytest.fail("the run is too short for this machine")
    start(train, ranks=2).succeed()
    Job(tmp_path, ["-m", "ddp.train", *options], 2).succeed()
    assert in_mid_write >= 3
    assert_same(run_dir, tmp_path / "run")
    assert checkpoints(run_dir) == checkpoints(tmp_path / "run")
