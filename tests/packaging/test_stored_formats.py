"""Files written by each format version still open. Never regenerate a sample: add a new one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from ddp.train import load_model
from ddp_watchdog.report.findings import load_findings
from ddp_watchdog.report.storage import load_report
from ddp_watchdog.system.records import encode
from launching import PROGRAMS
from sample_data import metrics

FORMAT_1 = Path(__file__).parents[1] / "samples" / "format-1"
FORMAT_2 = FORMAT_1.with_name("format-2")


def test_a_format_1_report_opens_whole(ddp_main, tmp_path):
    stored = json.loads((FORMAT_1 / "report.json").read_text())
    text = ddp_main("report", FORMAT_1, "--html", tmp_path / "page.html").stdout
    assert "never entered" in (tmp_path / "page.html").read_text()
    assert text.startswith("ddp: rank 2 stalled at step 5, at drill.py:40")
    assert all(line in text for line in [*stored["evidence"], *stored["advice"], "time.sleep"])
    assert json.loads(ddp_main("report", FORMAT_1, "--json").stdout) == stored


@pytest.mark.parametrize("name", ["", "deadlock", "mismatch", "restarted/attempts/1"])
def test_every_field_of_a_format_1_report_is_kept(ddp_main, tmp_path, name):
    stored = json.loads((FORMAT_1 / name / "report.json").read_text())
    kept = json.loads(encode(load_report(FORMAT_1 / name)))
    assert_within(stored, kept)
    text = ddp_main("report", FORMAT_1 / name, "--html", tmp_path / "page.html").stdout
    assert text.startswith(f"ddp: {stored['summary']}")
    assert "Who waits for whom" in (tmp_path / "page.html").read_text()


def assert_within(stored, kept):
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_within(value, kept[key])
    elif isinstance(stored, list):
        for pair in zip(stored, kept, strict=True):
            assert_within(*pair)
    else:
        assert stored == kept


def test_format_1_testimonies_give_their_verdict(ddp_main, tmp_path):
    shutil.copytree(FORMAT_1 / "unshared", tmp_path / "run")
    report = json.loads(ddp_main("report", tmp_path / "run", "--json").stdout)
    assert (report["cause"], report["culprits"], report["waiting"]) == ("stalled", [2], [0, 1, 3])
    assert [host["name"] for host in report["hosts"]] == ["h1", "h2", "h3"]


def test_format_1_weights_give_their_logged_loss():
    data = np.load(FORMAT_1 / "data.npz")
    scores = load_model(FORMAT_1)(torch.tensor(data["x_test"]) / 255)
    loss = torch.nn.functional.cross_entropy(scores, torch.tensor(data["y_test"]).long())
    assert loss.item() == pytest.approx(metrics(FORMAT_1, "test")[-1]["loss"], 1e-5)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("{", "damaged"),
        ('{"format": 1}', "damaged"),
        ("[]", "damaged"),
        ('{"format": 99}', "Upgrade"),
    ],
)
def test_an_unreadable_report_gets_a_message(ddp_main, tmp_path, content, words):
    (tmp_path / "report.json").write_text(content)
    result = ddp_main("report", tmp_path)
    assert result.returncode == 2
    assert words in result.stderr


def test_a_missing_run_folder_gets_a_message(ddp_main, tmp_path):
    result = ddp_main("report", tmp_path / "absent")
    assert result.returncode == 2
    assert "no run folder" in result.stderr


@pytest.mark.parametrize(
    ("run", "model"),
    [
        (FORMAT_1 / "table", PROGRAMS / "own_tasks.py:three_scores"),
        (FORMAT_1 / "folded-table", PROGRAMS / "own_tasks.py:three_scores"),  # 1.10 is 1.1 there
        (FORMAT_2 / "table", FORMAT_2 / "table/model.py:linear"),
    ],
)
def test_a_stored_preparation_gives_its_predictions(ddp_main, tmp_path, run, model):
    out = tmp_path / "p.csv"
    done = ddp_main("predict", run, "--data", run / "rows.csv", "--out", out, "--model", model)
    assert done.returncode == 0, done.stderr
    ours, stored = (np.loadtxt(p, str, delimiter=",") for p in (out, run / "predictions.csv"))
    assert (ours[0].tolist(), ours[:, 0].tolist()) == (stored[0].tolist(), stored[:, 0].tolist())
    np.testing.assert_allclose(ours[1:, 1:].astype(float), stored[1:, 1:].astype(float), 1e-4)


def test_format_1_findings_and_times_open_whole(ddp_main, tmp_path):
    lines = (FORMAT_1 / "slow" / "findings.jsonl").read_text().splitlines()
    stored = [json.loads(line) for line in lines]
    assert_within(stored, json.loads(encode(load_findings(FORMAT_1 / "slow"))))
    text = ddp_main("report", FORMAT_1 / "slow", "--html", page := tmp_path / "page.html").stdout
    assert stored[0]["summary"] in text and stored[0]["summary"] in page.read_text()
    rows = [line.split() for line in text.splitlines()[-3:]]
    assert [(row[0], int(row[5][:-1]) > 50) for row in rows] == [("0", 0), ("1", 1), ("2", 0)]


def test_a_findings_text_stays_text_and_a_damaged_line_is_passed_over(ddp_main, tmp_path):
    finding = {"format": 1, "kind": "slow", "ranks": [], "summary": "<script>\x1b[2J"}
    (tmp_path / "findings.jsonl").write_text(f'{json.dumps(finding)}\n{{"format": 1, "ki')
    text = ddp_main("report", tmp_path, "--html", tmp_path / "page.html").stdout
    assert "<script>?[2J" in text and "<script>" not in (tmp_path / "page.html").read_text()
