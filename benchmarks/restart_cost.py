"""What a killed rank costs under `ddp run` and under `torchrun`: python benchmarks/restart_cost.py

They take turns. Each starts cold, runs, loses the same rank at the same time, and runs on.
"""

import argparse
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

BIN, JOB = Path(sys.executable).parent, Path(__file__).with_name("restart_job.py")
_RUN = [f"{BIN}/ddp", "run", "-n", "2", "--max-restarts", "2"]
LAUNCHERS = {
    "ddp run": [*_RUN, "--", sys.executable],
    "ddp run --no-standby": [*_RUN, "--no-standby", "--", sys.executable],
    "torchrun": [f"{BIN}/torchrun", "--nproc-per-node", "2", "--max-restarts", "2"],
}
_SETTLE_S, _START_WITHIN_S = 15.0, 120.0


class Step(NamedTuple):
    """A line of the job's log."""

    at: float
    number: float
    pid: float


def steps_in(folder: Path) -> list[Step]:
    lines = (folder / "steps.log").read_text().split("\n")[:-1]
    return [Step(*map(float, line.split())) for line in lines]


def one_round(
    name: str, folder: Path, chance: random.Random, options: argparse.Namespace
) -> dict[str, float]:
    (folder / "steps.log").touch()
    command, started = [*LAUNCHERS[name], str(JOB), str(folder), str(options.width)], time.time()
    env = os.environ | {"DDP_RUN_DIR": str(folder / "run"), "OMP_NUM_THREADS": "1"}
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=env, stdout=quiet, stderr=quiet) as job:
        try:
            while not steps_in(folder):
                if job.poll() is not None or time.time() > started + _START_WITHIN_S:
                    sys.exit(f"The job did not start: {' '.join(command)}")
                time.sleep(0.2)
            time.sleep(_SETTLE_S * chance.uniform(1, 1.4))
            os.kill(int((folder / f"pid-{chance.randrange(2)}").read_text()), signal.SIGKILL)
            killed = time.time()
            time.sleep(options.window)
            return figures(steps_in(folder), started, killed, options.window)
        finally:
            job.terminate()


def figures(steps: list[Step], started: float, killed: float, window_s: float) -> dict[str, float]:
    before = [step for step in steps if step.pid == steps[0].pid]
    if not (after := [step for step in steps[len(before) :] if step.at < killed + window_s]):
        sys.exit("The job did not restart.")
    # The machine's speed drifts, so the undisturbed rate is taken on both sides of the kill.
    calm = [
        [step for step in before if step.at > killed - _SETTLE_S / 2],
        [step for step in after if step.at > killed + window_s / 3],
    ]
    rate = sum(len(part) - 1 for part in calm) / sum(part[-1].at - part[0].at for part in calm)
    cold_s, again_s = steps[0].at - started, after[0].at - killed
    return {
        "cold start, s": cold_s,
        "kill to next step, s": again_s,
        "that over the cold start": again_s / cold_s,
        "steps redone": before[-1].number + 1 - after[0].number,
        "undisturbed steps a second": rate,
        f"share of that rate, with a kill every {window_s:g} s": (
            (after[-1].number - before[-1].number) / window_s / rate
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--window", type=float, default=60, help="seconds between kills")
    parser.add_argument("--width", type=int, default=256, help="of the MLP's layers")
    options = parser.parse_args()
    results: dict[tuple[str, str], list[float]] = defaultdict(list)
    for number in range(options.rounds):
        for name in LAUNCHERS:
            with tempfile.TemporaryDirectory() as folder:
                found = one_round(name, Path(folder), random.Random(number), options)
            for figure, value in found.items():
                results[name, figure].append(value)
    for (name, figure), values in results.items():
        spread = f"{min(values):.3g}-{max(values):.3g}"
        print(f"{name}: {figure}: {statistics.median(values):.3g} ({spread})")


if __name__ == "__main__":
    main()
