"""The record of a failure, and its place in the run folder. Every view is made from it."""

import functools
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ddp_watchdog.diagnosis.flow import measure_flow
from ddp_watchdog.diagnosis.wait_graph import WaitGraph
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.evidence import Call, RankSnapshot, Stack
from ddp_watchdog.model.findings import Findings
from ddp_watchdog.model.frames import source_line, without_interception
from ddp_watchdog.report.explanation import explain
from ddp_watchdog.system.files import write_json
from ddp_watchdog.system.stacks import Sample

FORMAT = 1
REPORT_NAME = "report.json"
TESTIMONIES = "testimonies"
_RECENT_CALLS, _RECENT_CALLS_IF_LARGE, _LARGE_JOB = 12, 3, 256
_NO_SAMPLE = Sample()

Report = dict[str, Any]


def build_report(findings: Findings) -> Report:
    verdict, job = findings.verdict, findings.job
    testimonies = sorted(findings.hearing.testimonies, key=lambda t: min(t.job.ranks, default=0))
    now: dict[str, float] = defaultdict(float)  # each host has its own clock
    for rank in job.ranks.values():
        now[rank.host] = max([now[rank.host], *(c.ended or c.started for c in rank.recent[-1:])])
    frames = functools.cache(frame_records)  # most ranks have the same stack
    return {
        "format": FORMAT,
        "cause": verdict.cause.value,
        "culprits": list(verdict.culprits),
        "waiting": list(verdict.waiting),
        "collective": verdict.call and verdict.call.as_json(),
        **asdict(explain(findings)),
        "waited_s": round(findings.waited_s, 1),
        "wait_for": [{"ranks": ranks, "need": need} for ranks, need in WaitGraph(job).edges()],
        "attempt": testimonies[0].attempt if testimonies else "",
        "transport": _transport_record(findings),
        "hosts": [testimony.facts for testimony in testimonies if testimony.facts],
        "ranks": [
            _rank_record(findings, rank, now[findings.rank(rank).host], frames)
            for rank in sorted({*job.ranks, *job.mute})
        ],
    }


def _transport_record(findings: Findings) -> dict[str, Any]:
    flow = measure_flow(findings.hearing)
    return asdict(findings.hearing.route) | {
        "blocked": [
            {"from": b.sender, "to": b.receiver, **asdict(b.connection)} for b in flow.blockages
        ],
        "ports": [{"host": host, **asdict(port)} for host, port in flow.ports],
    }


def _rank_record(
    findings: Findings, rank: int, now: float, frames: Callable[[Stack], Any]
) -> dict[str, Any]:
    seen, sample = findings.rank(rank), findings.hearing.samples.get(rank, _NO_SAMPLE)
    unexpected = seen.failure and seen.failure.kind == "exception"
    most = _RECENT_CALLS if len(findings.job.ranks) <= _LARGE_JOB else _RECENT_CALLS_IF_LARGE
    calls = list(seen.recent[-most:])
    odd_call = findings.verdict.versions.get(rank)
    if odd_call and all(call.started != odd_call.started for call in calls):
        calls.insert(0, odd_call)
    return {
        "rank": rank,
        "host": seen.host,
        "pid": seen.pid,
        "step": seen.step,
        "stack": frames(findings.stack(rank)),
        "stack_note": sample.note,
        "native": sample.native,
        "polling": sample.transports,
        "failure": seen.failure and seen.failure.kind,
        "traceback": seen.failure.traceback if seen.failure and unexpected else "",
        "children": [
            {"pid": pid, "stack": frames(without_interception(stack))}
            for pid, stack in sample.children.items()
        ],
        "calls": [_call_record(call, seen, now) for call in calls],
    }


def _call_record(call: Call, seen: RankSnapshot, now: float) -> dict[str, Any]:
    """Times are in seconds from the host's last journalled event."""
    record = call.as_json()
    is_open = not call.ended and any(wait.started == call.started for wait in seen.waits)
    record["started_s"] = round(call.started - now, 6)
    record["ended_s"] = None if is_open else round((call.ended or call.started) - now, 6)
    return record


def frame_records(stack: Stack) -> list[dict[str, Any]]:
    return [asdict(frame) | {"source": source_line(frame)} for frame in stack]


def save_report(report: Report, run_dir: Path, shared: bool) -> None:
    run_dir.mkdir(parents=True, exist_ok=True)
    path = run_dir / REPORT_NAME
    # To the other hosts, a job that failed on one host looks cancelled. Keep the real verdict.
    if report["cause"] not in ("cancelled", "undecided") or not path.exists():
        write_json(path, report, shared)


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


def has_failed_before(run_dir: Path) -> bool:
    return any(run_dir.glob(f"attempts/*/{REPORT_NAME}"))


def shelve_report(run_dir: Path, also: Sequence[str] = ()) -> None:
    """Begin an attempt: move the previous one's report and testimonies to attempts/N/."""
    names = REPORT_NAME, TESTIMONIES, *also
    if paths := [path for name in names if (path := run_dir / name).exists()]:
        shelves = (run_dir / "attempts" / str(number) for number in itertools.count(1))
        shelf = next(shelf for shelf in shelves if not shelf.exists())
        shelf.mkdir(parents=True)
        for path in paths:
            path.rename(shelf / path.name)
