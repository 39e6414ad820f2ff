"""`ddp status`: what each rank of a live job is doing."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.evidence import JobSnapshot
from ddp_watchdog.model.run_folder import REPORT_NAME
from ddp_watchdog.model.trends import Part
from ddp_watchdog.peers import status
from ddp_watchdog.peers.live_state import STALE_S, LiveState, live_state
from ddp_watchdog.report import views
from ddp_watchdog.report.build import frame_records
from ddp_watchdog.report.findings import (
    finding_text,
    load_findings,
    load_times,
    shares_of,
    time_table,
)
from ddp_watchdog.report.metrics import SHARE_NAMES, render_metrics
from ddp_watchdog.report.phrases import rank_ranges
from ddp_watchdog.report.record import RankRecord
from ddp_watchdog.report.text import printable
from ddp_watchdog.sources.journal_source import JournalSource
from ddp_watchdog.supervise.outcome import stored_report
from ddp_watchdog.system.records import encode

_MOST_ROWS_UNMERGED = 16
_LATEST_PARTS = 10


def register(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="the job's run folder")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--stacks", action="store_true", help="also sample this host's ranks")
    form.add_argument("--json", action="store_true", help="print one JSON object")
    form.add_argument(
        "--prometheus", action="store_true", help="print metrics for the textfile collector"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    run_dir: Path = arguments.run_dir
    state = live_state(run_dir)
    # A collector must also learn that the job has ended, so there this is no error.
    if not state.rows and not (arguments.prometheus and run_dir.is_dir()):
        advice = "Give its --run-dir or DDP_RUN_DIR."
        if (run_dir / REPORT_NAME).exists():
            advice = f"It failed: see ddp report {run_dir}"
        raise UsageError(f"No running job has the run folder {run_dir}.\n{advice}")
    times = {rank: parts[-_LATEST_PARTS:] for rank, parts in load_times([run_dir]).items()}
    findings, name = load_findings(run_dir), str(run_dir.absolute())
    if arguments.json:
        ranks = _rank_records(state, times)
        fields = {"run_dir": name, "running": state.is_running, "ranks": ranks}
        print(encode({**fields, "findings": findings}, indent=1))
    elif arguments.prometheus:
        report = stored_report(run_dir)
        metrics = render_metrics(
            name,
            is_running=state.is_running,
            cause=report.cause if report else None,
            ranks=_rank_records(state, times) if state.is_running else [],
            findings=findings,
        )
        print(metrics)
    else:
        sections = [[*_table(state.rows), *_ages(state)], *([time_table(times)] if times else [])]
        sections += [finding_text(finding).splitlines() for finding in findings]
        if arguments.stacks:
            sections += [lines for source, job in state.here for lines in _stacks(source, job)]
        if arguments.stacks and state.ages_s:
            sections.append(["For the stacks of another host's ranks, run this command there."])
        print(printable("\n\n".join(map("\n".join, sections))))


def _rank_records(state: LiveState, times: Mapping[int, Sequence[Part]]) -> list[status.Row]:
    shares = {
        rank: {name: round(s, 4) for name, s in zip(SHARE_NAMES, shares_of(parts), strict=True)}
        for rank, parts in times.items()
    }
    ages_s = {host: round(age_s, 1) for host, age_s in state.ages_s.items()}
    return [
        row | {"age_s": ages_s.get(row["host"], 0.0), "shares": shares.get(row["rank"])}
        for row in state.rows
    ]


def _ages(state: LiveState) -> list[str]:
    doubt = " The job may have been killed."
    return [
        f"Host {host} wrote this {age_s:.0f} s ago.{doubt if age_s > STALE_S else ''}"
        for host, age_s in state.ages_s.items()
    ]


def _table(rows: list[status.Row]) -> list[str]:
    """Lay the rows out as a table. In a large job, ranks that are alike share a row."""
    groups: dict[object, list[status.Row]] = {}
    for row in rows:
        alike = row["host"], row["state"], row["step"], row["phase"], row["call"]
        groups.setdefault(alike if len(rows) > _MOST_ROWS_UNMERGED else id(row), []).append(row)
    table = [["rank", "host", "step", "state", "for", "in"]]
    for group in groups.values():
        row = group[0]
        phase = f'phase "{row["phase"]}"' if row["phase"] else ""
        table.append(
            [
                rank_ranges(member["rank"] for member in group),
                row["host"],
                "-" if row["step"] is None else str(row["step"]),
                row["state"],
                "-" if row["seconds"] is None else f"{row['seconds']:.1f} s",
                ", ".join(filter(None, [phase, row["call"]])),
            ]
        )
    return views.aligned(table)


def _stacks(source: JournalSource, job: JobSnapshot) -> list[list[str]]:
    """Sample the stacks of this host's ranks, without pausing or signalling any."""
    records = []
    for rank in (rank for rank in job.ranks.values() if rank.alive):
        sample = source.sample(rank.rank, native_samples=0)
        stack = frame_records(sample.stack, in_a_call=bool(rank.waits))
        records.append(RankRecord(rank.rank, stack=stack, stack_note=sample.note))
    return views.stack_sections(records, job.ranks)
