"""Runs `ddp attach` on a job that a test has started."""

import json
import subprocess

from launching import BIN, DEADLINE_S, PROGRAMS, job_environment
from ports import store_options

UNWATCHED = PROGRAMS / "unwatched.py"
GLOO = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def attach(folder, *arguments, prefix=(), env=None, wait_s=4):
    """The result has the saved `report`, or None."""
    command = [*prefix, BIN / "ddp", "attach", *arguments, "--run-dir", folder / "attached"]
    command += ["--wait", wait_s]
    result = subprocess.run(
        list(map(str, command)),
        env=job_environment() | (env or {}),
        capture_output=True,
        text=True,
        timeout=DEADLINE_S,
    )
    path = folder / "attached" / "report.json"
    result.report = json.loads(path.read_text()) if path.exists() else None
    result.output = result.stdout + result.stderr
    return result


def verdict_of(result, cause, culprits, op=None):
    assert result.returncode == 1 and result.report, result.output
    report = result.report
    assert (report["cause"], report["culprits"]) == (cause, culprits), result.output
    assert op is None or report["collective"]["op"] == op, result.output
    return report


def assert_progress(result):
    assert (result.returncode, result.report) == (0, None), result.output
    assert "the job makes progress" in result.output


def source_lines(report, rank):
    (entry,) = (entry for entry in report["ranks"] if entry["rank"] == rank)
    return "\n".join(frame["source"] for frame in entry["stack"])


def torchrun(ranks):
    return ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *store_options()]
