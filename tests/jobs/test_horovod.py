"""Horovod programs that fail. The healthy ones are in programs/horovod_cases.py."""

import json

import pytest

from launching import PROGRAMS, QUICK
from verdicts import assert_verdict

RESTARTS = PROGRAMS / "horovod_restarts.py"


@pytest.mark.repeat
@pytest.mark.alone
@pytest.mark.heavy
def test_a_killed_rank_costs_only_the_steps_since_the_last_commit(start, tmp_path):
    def results(name):
        return [json.loads((tmp_path / f"{name}-{rank}.json").read_text()) for rank in (0, 1)]

    start([RESTARTS, "calm"], ranks=2, env=QUICK | {"TEST_KILLS": ""}).succeed()
    (tmp_path / "places-1.log").unlink()
    command = ["run", "-n", 2, "--max-restarts", 2, "--", "python", RESTARTS, "killed"]
    job = start(command, ranks=0, program="ddp", env=QUICK | {"TEST_KILLS": "step8 count2"})
    assert job.succeed().warnings == []
    places = [f"step{step}" for step in range(1, 9)]
    places += ["reset", "step7", "step8", "step9", "step10", "count1", "count2"]
    places += ["reset", "step10", "count2", "count3"]
    assert (tmp_path / "places-1.log").read_text().split() == places
    assert results("killed") == results("calm")
    first, second = (result["seen"] for result in results("killed"))
    assert sorted(first[:10] + second[:10]) == sorted(first[10:] + second[10:]) == [*range(20)]


@pytest.mark.slow
def test_a_stall_inside_a_process_set_is_named(start):
    job = start([PROGRAMS / "horovod_stall.py"], ranks=3, env=QUICK | {"DDP_HANG_TIMEOUT": "3"})
    report = assert_verdict(job, "stalled", [2])
    assert report["waiting"] == [0, 1]
    assert "in stall," in report["summary"]


def test_the_equal_of_horovodrun_places_the_ranks_alike(ddp_main):
    shown = ddp_main("run", "-n", 4, "-H", "a:2,b:2", "--dry-run", "--", "python", "train.py")
    assert shown.returncode == 0, shown.stderr
    assert "a:2,b:2" in shown.stdout
