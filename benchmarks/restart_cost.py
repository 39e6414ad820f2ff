"""What a killed rank costs under `ddp run` and under `torchrun`: python benchmarks/restart_cost.py

They take turns. Each starts cold, runs, and loses the same ranks at the same times. The second kill
comes a window after the first, as all later ones would.
"""

import argparse
import itertools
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
_RUN = [f"{BIN}/ddp", "run", "-n", "2", "--max-restarts", "3"]
LAUNCHERS = {
    "ddp run": [*_RUN, "--", sys.executable],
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
            kills = []
            for pause_s in (options.window, _SETTLE_S):
                os.kill(int((folder / f"pid-{chance.randrange(2)}").read_text()), signal.SIGKILL)
                kills.append(time.time())
                time.sleep(pause_s)
            return figures(steps_in(folder), started, kills)
        finally:
            job.terminate()


def figures(steps: list[Step], started: float, kills: list[float]) -> dict[str, float]:
    attempts = [list(group) for _, group in itertools.groupby(steps, lambda step: step.pid)]
    if len(attempts) != 3:
        sys.exit("The job did not restart twice.")
    first, second, third = attempts
    # The machine's speed drifts, so the undisturbed rate is taken on both sides of the first kill.
    calm = [
        [step for step in first if step.at > kills[0] - _SETTLE_S / 2],
        [step for step in second if step.at > second[0].at + _SETTLE_S],
    ]
    rate = sum(len(part) - 1 for part in calm) / sum(part[-1].at - part[0].at for part in calm)
    # From one restart's first step to that of the next, which holds all that a kill costs.
    period_s = third[0].at - second[0].at
    return {
        "cold start, s": first[0].at - started,
        "first kill to next step, s": second[0].at - kills[0],
        "second kill to next step, s": third[0].at - kills[1],
        "steps redone": first[-1].number + 1 - second[0].number,
        "undisturbed steps a second": rate,
        "share of that rate, with a kill in every window": (
            1 - (period_s - (third[0].number - second[0].number) / rate) / (kills[1] - kills[0])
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
