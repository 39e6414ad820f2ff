"""What `ddp report --logs` concludes, and how it says so."""

import itertools
import json

import pytest
from log_cases import CASES, ONE_IS_SILENT, ONE_RAISES, RESTARTED, SHARE, SUM, dumps

from made_up_logs import cancelled, each, gives_up, raised, status, steps, timeout, torchrun_ends


@pytest.mark.parametrize("name", CASES)
def test_the_verdict(verdict_on, name):
    files, cause, culprits = CASES[name]
    assert verdict_on(files) == (cause, culprits)


def test_silence_is_not_put_as_more_than_it_is(ask):
    text = ask({"slurm-4711.out": steps() + ONE_IS_SILENT}).stdout
    first, second, *_ = text.splitlines()
    assert first == "ddp: stalled: the others waited, and there is no line from rank 2 about it."
    assert second == "Ranks 0, 1 and 3 waited 600 s in allreduce #812 (communicator world)."
    assert 'torchrun gives rank 0 as the "Root Cause"' in text
    assert "`ddp watch -- torchrun ...`" in text
    assert "Job 4711, program fit.py, time 20" in text


def test_an_undecided_report_says_what_is_missing(report_on):
    report = report_on(each(gives_up, [1, 2, 3]))
    assert "no line from rank 0" in report["summary"]
    assert "do not say how many ranks" in " ".join(report["evidence"])


def test_quotes_have_the_numbers_that_grep_gives(report_on):
    log = "10%|\r20%|\r\n" + steps(count=70_000) + "30%|\r" + ONE_IS_SILENT
    quotes, lines = report_on(log)["quotes"], log.split("\n")
    assert [quote["line"] for quote in quotes] == [70_002, 70_004, 70_006]
    assert all(q["file"] == "job.out" and q["text"] in lines[q["line"] - 1] for q in quotes)


def test_an_error_has_its_line_and_its_traceback(report_on):
    report = report_on(ONE_RAISES)
    assert report["summary"] == (
        "crashed: rank 2 on host gpu01 raised KeyError: 'label', at fit.py:41 in main."
    )
    assert report["waiting"] == [0, 1]
    assert report["ranks"][2]["traceback"] == raised(None).strip()


def test_a_loader_workers_error_has_the_workers_line(report_on):
    inner = raised(1).replace("Traceback", "Original Traceback").replace("line 41", "line 7")
    report = report_on(
        raised(1, "KeyError: Caught KeyError in DataLoader worker process 0.") + inner
    )
    assert "KeyError: 'label' (in a loader worker), at fit.py:7" in report["summary"]


def test_nccls_stack_gives_the_waiters_line(report_on):
    stack = (
        "[rank0]:[E301 x.cpp:1] Stack trace of the failed collective: \n"
        "#0 all_reduce from /env/lib/python3.11/site-packages/torch/distributed/c10d.py:9\n"
        "#1 main from /home/a/fit.py:41\n"
    )
    assert report_on(timeout(0) + status(0) + stack)["collective"]["line"] == 41


def test_dumps_give_the_call_the_group_and_the_line_in_any_order(ask, ddp_main):
    files = dumps([SUM, SHARE], [SUM, SUM], [SUM, SUM])
    expected = ask(files, "--json").stdout
    call = json.loads(expected)["collective"]
    assert [call[key] for key in ("op", "seq", "comm", "line")] == ["allreduce", 2, "world", 50]
    assert "Rank 0 made it at fit.py:49 in main" in expected
    for order in itertools.permutations(files):
        assert ddp_main("report", "--json", "--logs", *order).stdout == expected


def test_a_kill_is_not_said_to_prove_a_lack_of_memory(report_on):
    report = report_on(torchrun_ends([-15, -9]))
    assert report["summary"] == "crashed: rank 1 on host gpu01 was killed by SIGKILL."
    assert "which the log does not prove" in report["advice"][0]


def test_a_time_limit_points_to_the_last_progress(report_on):
    report = report_on(steps() + cancelled("TIME LIMIT"))
    assert (report["summary"], report["job_id"]) == (
        "cancelled: the job reached its time limit.",
        "4711",
    )
    assert "job.out:3" in report["advice"][0]


def test_no_failure_still_tells_of_what_looks_like_one(ask):
    result = ask(RESTARTED + steps() + raised(None, outermost="load"))
    assert result.returncode == 0
    assert result.stdout.startswith("ddp: no failure shows in job.out.")
    assert "went on after 1 traceback, the last at job.out:19" in result.stdout
    assert "An earlier attempt ends near job.out:10" in result.stdout
