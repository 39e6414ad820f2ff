"""What a killed rank costs a job under `ddp run`: python benchmarks/restart_cost.py

Each round starts a job cold, lets it run undisturbed, then kills a rank and lets it run again.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

CHECKPOINT_MINUTES = 0.1


def latest_step(run_dir: Path) -> int:
    try:
        with (run_dir / "metrics.jsonl").open("rb") as file:
            file.seek(max(file.seek(0, 2) - 1000, 0))
            return int(json.loads(file.read().split(b"\n")[-2])["step"])
    except (OSError, IndexError, ValueError):
        return 0


def until_next_step(job: subprocess.Popen[str], run_dir: Path) -> None:
    """Of an attempt that has yet to print its header."""
    assert job.stdout
    if not any(line.startswith("run folder") for line in job.stdout):
        sys.exit("The job ended.")
    before = latest_step(run_dir)
    while latest_step(run_dir) == before:
        time.sleep(0.005)


def one_round(run_dir: Path, window_s: float) -> tuple[float, float, float, float]:
    """Seconds to the first step, from the kill to the next, and until the lost steps are redone.

    Then the steps of the window after the kill, as a share of those of the window before.
    """
    train = [
        "-m",
        "ddp.train",
        "--steps",
        "100000000",
        f"--checkpoint-minutes={CHECKPOINT_MINUTES}",
    ]
    ddp = [Path(sys.executable).with_name("ddp"), "run", "-n", "2", "--max-restarts", "1"]
    command = [*ddp, "--run-dir", run_dir, "--", sys.executable, *train]
    started = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as job:
        try:
            until_next_step(job, run_dir)
            cold_s = time.perf_counter() - started
            time.sleep(window_s)
            undisturbed = latest_step(run_dir)
            family = psutil.Process(job.pid).children(recursive=True)
            next(p for p in family if p.cmdline()[1:3] == ["-m", "ddp.train"]).kill()
            killed = time.perf_counter()
            until_next_step(job, run_dir)
            again_s = time.perf_counter() - killed
            while latest_step(run_dir) < undisturbed:
                time.sleep(0.005)
            caught_up_s = time.perf_counter() - killed
            time.sleep(max(killed + window_s - time.perf_counter(), 0))
            share = (latest_step(run_dir) - undisturbed) / undisturbed
            return cold_s, again_s, caught_up_s, share
        finally:
            job.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--window", type=float, default=120, help="seconds between kills")
    options = parser.parse_args()
    results = []
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as folder:
            results.append(one_round(Path(folder), options.window))
    cold, again, caught_up, share = zip(*results, strict=True)
    extra = [b - a for a, b in zip(cold, again, strict=True)]
    rows = {"cold start, s": cold, "kill to next step, s": again, "the difference, s": extra}
    rows["kill to the step that it had reached, s"] = caught_up
    rows[f"share of the rate, with a kill every {options.window:g} s"] = share
    for name, values in rows.items():
        print(f"{name}: {statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})")


if __name__ == "__main__":
    main()
