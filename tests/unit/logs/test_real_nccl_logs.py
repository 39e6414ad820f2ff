"""Logs and dumps of unwatched programs of nccl_faults.py and torch_faults.py.

They are from torch 2.11 and NCCL 2.28 on an H100. Only their paths have been changed.
"""

import json
from pathlib import Path

import pytest

LOGS = Path(__file__).parents[2] / "samples" / "nccl-logs"


@pytest.mark.parametrize("part", ["", "job.out"], ids=["with dumps", "log alone"])
@pytest.mark.parametrize(
    ("name", "cause", "culprits", "waiting"),
    [
        ("busy", "stalled", [1], {0, 2}),
        ("raises", "crashed", [2], {0, 1}),
        ("stuck_kernel", "undecided", [], {0, 1, 2}),
        ("misses_a_batch", "undecided", [], {0}),  # the others' batches have ended
    ],
)
def test_the_verdict(ddp_main, part, name, cause, culprits, waiting):
    report = json.loads(ddp_main("report", "--logs", LOGS / name / part, "--json").stdout)
    assert (report["cause"], report["culprits"]) == (cause, culprits)
    assert set(report["waiting"]) <= waiting
