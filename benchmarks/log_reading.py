"""How long `ddp report --logs` takes on a log of 1 GB, and its memory, beside `grep` on that log.

Usage: log_reading.py [MEGABYTES]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
import made_up_logs as logs

ROUNDS = 3
FAILURE = logs.each(logs.gives_up, [0, 1, 3]) + logs.torchrun_ends([-6, -6, -15, -6])
STEPS = "".join(
    f"[rank{n % 4}]: 2026-03-01 02:00:00,123 INFO step {n}: loss 0.{n} error 0.02 timeout=600\n"
    for n in range(1000)
)
CAUGHT = logs.raised(None, outermost="load")
BAR = "".join(f"\r {n // 10}%|###   | {n}/1000 [00:10<00:20]" for n in range(1000))
FILLERS = {
    "lines of steps": STEPS,
    "a progress bar": BAR,
    "steps, with a caught traceback every 1,000 lines": CAUGHT + STEPS,
    "nothing but caught tracebacks": CAUGHT * 100,
}


def measure(command: list[str]) -> tuple[float, float, str]:
    """Return its time in seconds, its largest memory in MB, and its output."""
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6, output


def main(megabytes: int = 1000) -> None:
    print(f"| {megabytes:,} MB of | time | memory | time over `grep -c` |\n|---|---|---|---|")
    for name, filler in FILLERS.items():
        with tempfile.NamedTemporaryFile("w", suffix=".out") as log:
            log.writelines([filler] * (megabytes * 10**6 // len(filler)) + ["\n", FAILURE])
            log.flush()
            ddp = str(Path(sys.executable).with_name("ddp"))
            ours, greps = [], []
            for _ in range(ROUNDS):
                ours.append(measure([ddp, "report", "--json", "--logs", log.name]))
                greps.append(measure(["grep", "-cE", "WorkNCCL|Traceback|exitcode", log.name]))
        assert all(json.loads(output)["culprits"] == [2] for _, _, output in ours)
        seconds, grep_s = (statistics.median(run[0] for run in runs) for runs in (ours, greps))
        memory = max(run[1] for run in ours)
        print(
            f"| {name} | {seconds:.1f} s | {memory:.0f} MB | {seconds / grep_s:.0f} |", flush=True
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
