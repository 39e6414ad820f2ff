"""What a large table costs in memory, disk and time: python table_memory.py ROWS ...

A row has ten numbers with three decimals, three columns of 100 categories, and a class. Each figure
for memory is the peak resident size of one process, less that of the same command on 1,000 rows.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

BIN = Path(sys.executable).parent
TINY, ROWS_AT_ONCE, STEPS = 1000, 100_000, 500
NAMES = "abcdefghijklmy"


class Cost(NamedTuple):
    """Of one command."""

    memory_mb: float
    disk_mb: float
    seconds: float


def save(path: Path, rows: int) -> None:
    import numpy as np
    import pyarrow as pa
    from pyarrow import csv, parquet

    generator = np.random.default_rng(0)
    cells = ["%.3f"] * 10 + ["v%d"] * 3 + ["%d"]
    values = [f'"{cell}"' if cell[0] == "v" else cell for cell in cells]
    record = ", ".join(f'"{name}": {value}' for name, value in zip(NAMES, values, strict=True))
    is_json, text = path.suffix == ".jsonl", path.with_suffix(".text")
    with text.open("w") as file:
        file.write("" if is_json else f"{','.join(NAMES)}\n")
        for start in range(0, rows, ROWS_AT_ONCE):
            count = min(ROWS_AT_ONCE, rows - start)
            numbers = generator.normal(size=(count, 10))
            table = np.hstack([numbers, generator.integers(0, [100, 100, 100, 2], (count, 4))])
            np.savetxt(file, table, f"{{{record}}}" if is_json else ",".join(cells))
    if path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_batches(csv.open_csv(text)), path)
        text.unlink()
    else:
        text.replace(path)


def disk_used(pid: int, folder: Path) -> int:
    """By the open files of a process, which include those with no name."""
    sizes = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        if link.readlink().is_relative_to(folder):
            sizes[link.stat().st_ino] = link.stat().st_size
    return sum(sizes.values())


def measure(folder: Path, *command: object) -> Cost:
    (scratch := folder / "scratch").mkdir(exist_ok=True)
    env = os.environ | {"TMPDIR": str(scratch), "OMP_NUM_THREADS": "1"}
    started, disk = time.perf_counter(), 0
    job = subprocess.Popen([*map(str, command)], env=env, stdout=subprocess.DEVNULL)
    while not (ended := os.wait4(job.pid, os.WNOHANG))[0]:
        with contextlib.suppress(OSError):
            disk = max(disk, disk_used(job.pid, scratch))
        time.sleep(0.05)
    if ended[1]:
        sys.exit(f"This failed: {job.args!r}")
    return Cost(ended[2].ru_maxrss * 1024 / 1e6, disk / 1e6, time.perf_counter() - started)


def train_and_predict(rows: int, suffix: str) -> tuple[float, float, dict[str, Cost]]:
    """Also returns the file's size in MB, and the median step in ms."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        table, run = folder / f"table.{suffix}", folder / "run"
        # In another process, since a child's peak starts from the size of its parent.
        (maker := multiprocessing.Process(target=save, args=(table, rows))).start()
        maker.join()
        train = ["-m", "ddp.train", "--target", "y", "--steps", STEPS, "--run-dir", run]
        predict = ["predict", run, "--out", folder / "out.csv"]
        costs = {
            "train": measure(folder, sys.executable, *train, "--data", table),
            "predict": measure(folder, BIN / "ddp", *predict, "--data", table),
        }
        logged = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        speed = statistics.median(row["samples_per_s"] for row in logged if row["split"] == "train")
        return table.stat().st_size / 1e6, 64_000 / speed, costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", type=int)
    parser.add_argument("--formats", nargs="+", default=["csv", "parquet", "jsonl"])
    options = parser.parse_args()
    for suffix in options.formats:
        _, _, tiny = train_and_predict(TINY, suffix)
        for rows in options.rows:
            size, step_ms, costs = train_and_predict(rows, suffix)
            print(f"{rows:,} rows as {suffix}: {size:,.0f} MB, {step_ms:.2f} ms a step")
            for command, cost in costs.items():
                more = cost.memory_mb - tiny[command].memory_mb
                print(
                    f"  {command:8}{more:,.0f} MB more memory ({more / size:.1f} times the file), "
                    f"{cost.disk_mb:,.0f} MB in TMPDIR, {cost.seconds:.0f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
