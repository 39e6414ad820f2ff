"""Groupings of a report's ranks that the text and the page both show."""

import itertools
import os
import re
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass

from ddp_watchdog.report.phrases import capitalised, name_ranks, short_call_text, size_text
from ddp_watchdog.report.record import CallRecord, FrameRecord, RankRecord, Report

_MOST_FRAMES = 10
_MOST_HOSTS = 3
_MOST_TRACEBACK_LINES = 40


def _merged(
    ranks: Sequence[RankRecord], culprits: Collection[int], key: Callable[[RankRecord], Hashable]
) -> list[list[RankRecord]]:
    """Ranks with equal keys together: the culprits first, then the larger groups."""
    groups: dict[tuple[bool, Hashable], list[RankRecord]] = {}
    for rank in ranks:
        groups.setdefault((rank.rank not in culprits, key(rank)), []).append(rank)
    return [groups[k] for k in sorted(groups, key=lambda k: (k[0], -len(groups[k])))]


def stack_sections(ranks: Sequence[RankRecord], culprits: Collection[int]) -> list[list[str]]:
    """A heading and its lines, for each group of ranks whose stacks read the same."""
    sections = []
    for group in _merged(ranks, blamed := set(culprits), lambda rank: _folded(rank.stack)):
        rank = max(group, key=lambda rank: len(rank.native))
        if lines := _whereabouts(rank, in_full=rank.rank in blamed):
            sections.append([capitalised(name_ranks(r.rank for r in group)) + lines[0], *lines[1:]])
    return sections


def _whereabouts(rank: RankRecord, in_full: bool) -> list[str]:
    """Lines about one rank. The first continues a sentence that begins with its name."""
    if rank.traceback and in_full:
        lines = rank.traceback.splitlines()
        if len(lines) > _MOST_TRACEBACK_LINES:
            lines[5 : -_MOST_TRACEBACK_LINES + 6] = ["  ..."]
        return [" raised:", *(f"    {line}" for line in lines)]
    note = rank.stack_note
    if not rank.stack:
        return [f" has no stack: {note}."] if note and in_full else []
    lines = [f", innermost call first{f' ({note})' if note else ''}:"]
    if rank.native:
        polling = f"; polling {' and '.join(rank.polling)}" if rank.polling else ""
        lines.append(f"    [native: {' < '.join(rank.native)}{polling}]")
    lines += _stack(rank.stack)
    children: dict[tuple[str, ...], list[str]] = {}
    for child in rank.children if in_full else ():
        if child.stack:
            children.setdefault(tuple(_stack(child.stack)), []).append(str(child.pid))
    for stack, pids in list(children.items())[:3]:
        lines += [f"Its child, pid {', '.join(pids)}:", *stack]
    return lines


def _folded(frames: Sequence[FrameRecord]) -> tuple[tuple[str, str, str], ...]:
    """A row for each frame. A run of our own frames is one row, for the call that entered it."""
    rows = []
    shown = (frame for frame in frames if not frame.file.startswith("<frozen"))
    for internal, run in itertools.groupby(shown, key=lambda frame: frame.internal):
        if internal:
            entry = list(run)[-1].function
            rows.append(("[mpi-ddp]", "" if entry.startswith(("_", "<")) else entry, ""))
        else:
            rows += [
                (f"{f.file}:{f.line}" if f.line else f.file, f.function, (f.source or "")[:100])
                for f in run
            ]
    return tuple(rows)


def _stack(frames: Sequence[FrameRecord]) -> list[str]:
    rows = [[os.path.basename(place), *rest] for place, *rest in _folded(frames)]
    # Both ends matter: what it is doing, and the program's line that led there.
    if len(rows) > _MOST_FRAMES:
        rows[_MOST_FRAMES // 2 : 1 - _MOST_FRAMES // 2] = [["...", "", ""]]
    return [f"    {line}" for line in aligned(rows)]


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


@dataclass(frozen=True)
class CallTable:
    """The last calls of some groups of ranks, side by side."""

    columns: list[list[int]]  # the ranks of each
    rows: list[list[CallRecord | None]]
    first_difference: int | None


def call_table(report: Report, most_columns: int, most_rows: int) -> CallTable:
    """Rows are aligned by the calls' numbers if the verdict names a collective."""
    named, culprits = report.collective, set(report.culprits)
    if named and (not named.seq or named.is_message or named.op == "finalize"):
        named = None

    def shown(rank: RankRecord) -> dict[int, CallRecord]:
        if not named:
            return dict(enumerate(rank.calls[-most_rows:], -len(rank.calls[-most_rows:])))
        alike = (call for call in rank.calls if call.comm == named.comm and not call.is_message)
        return {call.seq: call for call in alike if named.seq - most_rows < call.seq <= named.seq}

    groups = _merged(report.ranks, culprits, lambda r: tuple(map(_essence, shown(r).values())))
    groups = [g for g in groups if shown(g[0]) or g[0].rank in culprits][:most_columns]
    columns = [shown(group[0]) for group in groups]
    rows = [[column.get(place) for column in columns] for place in sorted(set().union(*columns))]
    # A gap above a rank's first call is only the end of its record.
    differing = (
        index
        for index, row in enumerate(rows)
        if len({_essence(call) for call in row if call}) > 1
        or (index == len(rows) - 1 and None in row)
    )
    numbers = [[rank.rank for rank in group] for group in groups]
    return CallTable(numbers, rows, next(differing, None) if named else None)


def _essence(call: CallRecord) -> Hashable:
    return call.op, call.seq, call.label, call.arguments, call.to, call.from_


def cell_text(call: CallRecord | None) -> str:
    if call is None:
        return "-"
    detail = call.label or call.arguments
    return short_call_text(call) + (f" ({detail})" if detail else "")


def quote_lines(report: Report) -> list[str]:
    return [f"    {quote.file}:{quote.line}: {quote.text}" for quote in report.quotes]


def job_lines(report: Report) -> list[str]:
    """Say which job this was, in one line, as far as that is known."""
    facts = [
        report.job_id and f"job {report.job_id}",
        report.program and f"program {report.program}",
        report.time and f"time {re.sub(r'[.][0-9]+', '', report.time).replace('T', ' ')}",
    ]
    return [f"{capitalised(', '.join(filter(None, facts)))}."] if any(facts) else []


def host_lines(report: Report) -> list[str]:
    """The culprits' hosts come first. Versions and variables are shown where they differ."""
    blamed = {rank.host for rank in report.blamed}
    hosts = sorted(report.hosts, key=lambda host: host.name not in blamed)
    lines: list[str] = []
    for host in hosts[:_MOST_HOSTS]:
        versions = [f"{name} {version}" for name, version in host.versions.items()]
        lines.append(
            f"Host {host.name}: load {host.load} on {host.cores} cores, "
            f"{size_text(host.memory_available_bytes)} of {size_text(host.memory_bytes)} free."
        )
        details = (
            ", ".join(filter(None, [*versions, host.mpi])),
            " ".join(f"{name}={value}" for name, value in host.variables.items()),
        )
        lines += [f"    {text}" for text in details if text and f"    {text}" not in lines]
    more = len(hosts) - _MOST_HOSTS
    return [*lines, f"{more:,} other hosts are in report.json."] if more > 0 else lines
