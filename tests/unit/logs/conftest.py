import json

import pytest


@pytest.fixture
def ask(ddp_main, tmp_path, monkeypatch):
    """Writes one log, or files by their names, and runs `ddp report --logs` on their folder."""
    monkeypatch.chdir(tmp_path)

    def run(files, *options):
        for name, content in (files if isinstance(files, dict) else {"job.out": files}).items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return ddp_main("report", *options, "--logs", ".")

    return run


@pytest.fixture
def report_on(ask):
    def run(files):
        result = ask(files, "--json")
        assert (result.returncode, result.stderr) == (0, "")
        report = json.loads(result.stdout)
        # That is the advice of a report whose explanation has raised.
        assert not report or "Compare the stacks below." not in report["advice"]
        return report

    return run


@pytest.fixture
def verdict_on(report_on):
    def run(files):
        report = report_on(files)
        return (report["cause"], report["culprits"]) if report else (None, [])

    return run
