"""`ddp status`: what each rank of a live job is doing."""

import argparse
import time
from pathlib import Path

from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.evidence import JobSnapshot
from ddp_watchdog.model.run_folder import REPORT_NAME
from ddp_watchdog.peers import status
from ddp_watchdog.report import views
from ddp_watchdog.report.build import frame_records
from ddp_watchdog.report.findings import finding_text, load_findings, load_times, time_table
from ddp_watchdog.report.phrases import rank_ranges
from ddp_watchdog.report.record import RankRecord
from ddp_watchdog.report.text import printable
from ddp_watchdog.sources.journal_source import JournalSource, jobs_on_this_host

_MOST_ROWS_UNMERGED = 16
_LATEST_PARTS = 10
_STALE_S = 90.0  # a network file system may hide a new file for a minute


def register(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="the job's run folder")
    parser.add_argument("--stacks", action="store_true", help="also sample this host's ranks")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    run_dir: Path = arguments.run_dir
    here = [(source, job) for source, job in jobs_on_this_host(run_dir) if source.living()]
    rows = [row for _, job in here for row in status.status_rows(job)]
    notes = []
    hosts = {row["host"] for row in rows}
    published = sorted(status.published(run_dir), key=lambda host: host.written)
    # Show only the current attempt, since one that was killed leaves its records behind.
    attempts = [source.settings.attempt for source, _ in here]
    attempts += [host.outline.attempt for host in reversed(published)]
    attempt = next(iter(attempts), None)
    for host in (s for s in published if s.outline.attempt == attempt):
        if elsewhere := [row for row in host.rows if row["host"] not in hosts]:
            rows += elsewhere
            age_s = max(time.time() - host.written, 0)
            doubt = " The job may have been killed." if age_s > _STALE_S else ""
            notes.append(f"Host {elsewhere[0]['host']} wrote this {age_s:.0f} s ago.{doubt}")
    if not rows:
        advice = "Give its --run-dir or DDP_RUN_DIR."
        if (run_dir / REPORT_NAME).exists():
            advice = f"It failed: see ddp report {run_dir}"
        raise UsageError(f"No running job has the run folder {run_dir}.\n{advice}")
    sections = [[*_table(rows), *notes]]
    if times := load_times([run_dir]):
        sections.append(time_table({rank: parts[-_LATEST_PARTS:] for rank, parts in times.items()}))
    sections += [finding_text(finding).splitlines() for finding in load_findings(run_dir)]
    if arguments.stacks:
        sections += [lines for source, job in here for lines in _stacks(source, job)]
        if notes:
            sections.append(["For the stacks of another host's ranks, run this command there."])
    print(printable("\n\n".join(map("\n".join, sections))))


def _table(rows: list[status.Row]) -> list[str]:
    """Lay the rows out as a table. In a large job, ranks that are alike share a row."""
    groups: dict[object, list[status.Row]] = {}
    for row in sorted(rows, key=lambda row: row["rank"]):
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
