"""Compare mpi-ddp with its peers, and write tables, JSON and a plot."""

import argparse
import json
from pathlib import Path

from peers.plot import draw
from peers.sections import SECTIONS
from peers.tables import TABLES

parser = argparse.ArgumentParser(prog="make bench ARGS=...", description=__doc__)
parser.add_argument("--only", nargs="*", choices=SECTIONS, default=list(SECTIONS))
parser.add_argument("--rounds", type=int, default=15)
parser.add_argument("--out", type=Path, default=Path("build/bench"), help="keeps other sections")
options = parser.parse_args()

options.out.mkdir(parents=True, exist_ok=True)
record = options.out / "results.json"
results = json.loads(record.read_text()) if record.exists() else {}
for section in options.only:
    results[section] = SECTIONS[section](options.rounds)
    record.write_text(json.dumps(results))
    print("", *TABLES[section](results[section]), sep="\n", flush=True)
tables = (table for section, runs in results.items() for table in TABLES[section](runs))
(options.out / "results.md").write_text("\n".join(tables))
draw(results, options.out / "results.png")
print(f"Wrote results.md, results.json and results.png in {options.out}")
