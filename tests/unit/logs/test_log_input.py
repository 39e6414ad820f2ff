"""What `ddp report` refuses, and that a log's text stays text."""

import gzip
import json
import os
import pickle
import subprocess
import sys

import pytest
from log_cases import ONE_IS_SILENT, ONE_RAISES, SUM, dumps

from ddp_watchdog.sources.logs import files, log_file
from ddp_watchdog.sources.logs.scanning import MOST_LINE_BYTES
from made_up_logs import CLOSED, dump, raised, steps


def refusal(result):
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.count("ddp: ") == 1
    return result.stderr


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("was-run",)


def test_a_dump_that_names_code_is_refused_and_not_run(ask, tmp_path):
    result = ask({"trace_rank_0": pickle.dumps({"version": "2", "entries": [MakesAFolder()]})})
    assert "it names the code posix.mkdir" in refusal(result)
    assert not (tmp_path / "was-run").exists()


@pytest.mark.parametrize(
    "data",
    [
        pickle.dumps([1, 2]),
        pickle.dumps({"version": "2", "entries": [{"collective_seq_id": "x"}]}),
        b"\x80\x02Nr\xff\xff\xff\x7f.",  # this asks for a table of 32 GiB
    ],
)
def test_a_pickle_that_is_no_dump_is_refused(ask, data):
    assert "was not loaded as a flight-recorder dump" in refusal(ask({"trace_rank_0": data}))


def test_a_dump_past_the_limit_is_refused(ask, monkeypatch):
    monkeypatch.setattr(files, "MOST_DUMP_BYTES", 2**20)
    assert "larger than 1 MiB" in refusal(ask({"trace_rank_0": dump([SUM]) + bytes(2**20)}))


def test_a_dump_that_was_cut_short_is_passed_over(report_on):
    given = dumps([SUM] * 2, [SUM], [SUM] * 2)
    report = report_on(given | {"dumps/trace_2": given["dumps/trace_2"][:200]})
    assert report["culprits"] == [1]
    assert "trace_2 was not loaded as a flight-recorder dump: it is cut short." in str(report)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a\n" + b"x" * (MOST_LINE_BYTES + 2), "Line 2 of job.out is longer than 1 MiB"),
        (gzip.compress(steps(count=500).encode()), "zcat"),
        (ONE_RAISES.encode("utf-16"), "neither text in UTF-8"),
        (dump([SUM]), "its name does not end in a rank"),
    ],
    ids=["long line", "packed", "wide", "renamed dump"],
)
def test_a_file_that_cannot_be_read_is_refused_if_named_and_noted_if_not(
    ask, ddp_main, content, cause
):
    result = ask({"job.out": content, "other.out": ONE_RAISES})
    assert result.stdout.startswith("ddp: crashed: rank 2") and "job.out is" in result.stdout
    assert cause in refusal(ddp_main("report", "--logs", "job.out"))


def test_a_bar_that_never_ends_its_line_is_not_a_long_line(verdict_on):
    assert verdict_on(" 9%|#   | 9/99\r" * 200_000 + ONE_RAISES) == ("crashed", [2])


def test_of_a_flood_of_errors_the_first_and_the_last_are_read(report_on, monkeypatch):
    for limit in ("_FIRST_CHARACTERS", "_LAST_CHARACTERS"):
        monkeypatch.setattr(log_file, limit, 10_000)
    flood = (raised(None, outermost="load") + "loading the data\n" * 300) * 50
    report = report_on(raised(2) + flood + raised(0, CLOSED))
    assert (report["culprits"], report["waiting"]) == ([2], [0])
    assert "job.out has too many errors to read them all, so lines 1," in str(report["evidence"])


def test_nothing_to_read_is_refused(ask, ddp_main):
    assert "There is no log or dump in ." in refusal(ask({}))
    assert "Cannot read gone.out: No such file" in refusal(ddp_main("report", "--logs", "gone.out"))
    assert "Name one run" in refusal(ddp_main("report", ".", "--logs", "."))


@pytest.mark.parametrize(
    "given",
    [
        {"slurm-1.out": ONE_RAISES, "slurm-2.out": steps()},
        {"a.log": ONE_RAISES, "b.log": ONE_IS_SILENT.replace("pid: 7", "pid: 8")},
        {"a/trace_0": dump([SUM]), "b/trace_0": dump([SUM])},
    ],
)
def test_the_files_of_two_jobs_are_not_mixed(ask, given):
    assert "from different jobs" in refusal(ask(given))


def test_a_folder_that_is_not_ours_points_to_logs(ask, ddp_main):
    ask({"last night/job.out": ONE_RAISES, "ours/times/0.json": "", "fit/metrics.jsonl": "{}"})
    for path in ("last night", "last night/job.out"):
        assert f"ddp report --logs '{path}'" in refusal(ddp_main("report", path))
    assert "--logs fit" in refusal(ddp_main("report", "fit"))
    ask({"saved/checkpoints/step-00000010/checkpoint.json": "{}"})
    for path in ("ours", "saved"):
        assert "no failure was recorded" in ddp_main("report", path).stdout


def test_a_logs_text_stays_text(ask, tmp_path):
    (tmp_path / "secret.py").write_text("the password\n" * 99)
    error = "KeyError: <script>alert(1)</script> \x1b]0;title\x07\x9b2J\u202e"
    log = raised(1, error).replace("/home/a/fit.py", str(tmp_path / "secret.py"))
    text = ask({"<b>\x1b[1m.out": log}, "--html", "page.html").stdout
    page = (tmp_path / "page.html").read_text()
    assert "<script>alert(1)" in text and text.replace("\n", "").isprintable()
    assert "&lt;b&gt;?[1m.out:6: [rank1]: KeyError: &lt;script&gt;" in page
    assert "<script" not in page and "the password" not in page + text


def test_the_standard_input_needs_no_torch():
    program = (
        "import sys; sys.modules['torch'] = None; import ddp_watchdog.commands.main as m; m.main()"
    )
    command = [sys.executable, "-c", program, "report", "--json", "--logs", "-"]
    printed = subprocess.check_output(command, input=ONE_RAISES, text=True)
    assert json.loads(printed)["quotes"][0]["file"] == "standard input"
