"""The record of a failure, and its place in the run folder. Every view is made from it."""

import itertools
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ddp_watchdog.errors import UsageError
from ddp_watchdog.evidence import Stack
from ddp_watchdog.explanation import Findings, explain
from ddp_watchdog.files import write_json
from ddp_watchdog.frames import source_line
from ddp_watchdog.stacks import Sample

FORMAT = 1
REPORT_NAME = "report.json"
_RECENT_CALLS = 8

Report = dict[str, Any]


def build_report(findings: Findings) -> Report:
    verdict = findings.verdict
    return {
        "format": FORMAT,
        "cause": verdict.cause.value,
        "culprits": list(verdict.culprits),
        "waiting": list(verdict.waiting),
        "collective": verdict.call and asdict(verdict.call),
        **asdict(explain(findings)),
        "ranks": [_rank_record(findings, rank) for rank in sorted(findings.job.ranks)],
    }


def _rank_record(findings: Findings, rank: int) -> dict[str, Any]:
    seen, sample = findings.job.ranks[rank], findings.samples.get(rank, Sample())
    unexpected = seen.failure and seen.failure.kind == "exception"
    return {
        "rank": rank,
        "host": seen.host,
        "pid": seen.pid,
        "step": seen.step,
        "stack": _frames(findings.stack(rank)),
        "stack_note": sample.note,
        "traceback": seen.failure.traceback if seen.failure and unexpected else "",
        "children": [{"pid": pid, "stack": _frames(s)} for pid, s in sample.children.items()],
        "calls": [asdict(call) for call in seen.recent[-_RECENT_CALLS:]],
    }


def _frames(stack: Stack) -> list[dict[str, Any]]:
    return [asdict(frame) | {"source": source_line(frame)} for frame in stack]


def save_report(report: Report, run_dir: Path) -> None:
    run_dir.mkdir(parents=True, exist_ok=True)
    path = run_dir / REPORT_NAME
    # To the other hosts, a job that failed on one host looks cancelled. Keep the real verdict.
    if report["culprits"] or not path.exists():
        write_json(path, report)


def load_report(run_dir: Path) -> Report:
    path = run_dir / REPORT_NAME
    try:
        report: Report = json.loads(path.read_text())
        version = int(report["format"])
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError):
        raise damaged_report(run_dir) from None
    if version > FORMAT:
        raise UsageError(
            f"{path} has format {version}, and this mpi-ddp reads up to {FORMAT}.\nUpgrade mpi-ddp."
        )
    return report


def damaged_report(run_dir: Path) -> UsageError:
    return UsageError(
        f"{run_dir / REPORT_NAME} is damaged, or is not a report of mpi-ddp.\n"
        "The job's own output holds the report as text."
    )


def shelve_report(run_dir: Path) -> None:
    """Begin an attempt: move the previous one's report, if any, to attempts/N/."""
    path = run_dir / REPORT_NAME
    if path.exists():
        shelves = (run_dir / "attempts" / str(number) for number in itertools.count(1))
        shelf = next(shelf for shelf in shelves if not shelf.exists())
        shelf.mkdir(parents=True)
        path.rename(shelf / REPORT_NAME)
