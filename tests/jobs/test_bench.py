"""`ddp bench`, and the trainer's account of a step. No test asserts a speed."""

import json
import re

import pytest

from launching import QUICK
from sample_data import OWN


@pytest.mark.repeat
@pytest.mark.heavy
def test_ddp_bench_starts_its_own_ranks_and_its_figures_fit_together(start):
    arguments = ["bench", "--json", "--rounds", 2, "--max-mb", 4]
    output = start(arguments, ranks=0, env=QUICK, program="ddp").succeed().output
    record, _ = json.JSONDecoder().raw_decode(output, output.index("{"))
    assert (record["ranks"], record["hosts"]) == (2, 1)
    rows = record["allreduce"]
    assert (rows[0]["bytes"], rows[0]["seconds"]["median"]) == (4, record["latency_s"])
    for row in rows:
        assert row["bytes"] <= 4 << 20
        assert 0 < row["seconds"]["low"] <= row["seconds"]["median"] <= row["seconds"]["high"]
        assert row["bus_bytes_per_s"] == pytest.approx(row["bytes"] / row["seconds"]["median"])
    assert record["step"]["parameters"] == 10_020_874
    assert record["bucket_cap_mb"] in (1, 4)


def test_ddp_bench_refuses_a_single_rank(start):
    job = start(["bench"], ranks=1, program="ddp").finish()
    assert (job.returncode, job.output.count("two or more")) == (2, 1), job.output


def test_the_summary_puts_a_slow_ranks_time_where_it_belongs(start):
    arguments = ["-m", "ddp.train", "--model", f"{OWN}:sleepy_on_rank_one", "--steps", 4]
    output = start(arguments, ranks=2, env=QUICK).succeed().output
    rows = re.findall(r"^  (\D+?) +\S+ [µm]?s +(\d+)%", output, re.MULTILINE)
    shares = {part: int(share) for part, share in rows}
    assert {"data", "backward", "exposed communication", "optimizer"} < shares.keys()
    assert sum(shares.values()) == pytest.approx(100, abs=len(shares) / 2)  # each is rounded
    # One rank of two sleeps in forward, for as long as the other waits.
    assert sorted(shares, key=shares.get)[-2:] in (
        ["forward", "waiting for the slowest rank"],
        ["waiting for the slowest rank", "forward"],
    )
    assert "(rank 1 waited least)" in output
