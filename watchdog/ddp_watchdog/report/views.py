"""Groupings of a report's ranks that the text and the HTML both show."""

import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from ddp_watchdog.report.build import Report
from ddp_watchdog.report.phrases import capitalised, name_ranks, short_call_text, size_text

_MOST_FRAMES = 10
_MOST_HOSTS = 3
_MOST_TRACEBACK_LINES = 40

Rank = dict[str, Any]


def merged(report: Report, key: Callable[[Rank], Hashable]) -> list[list[Rank]]:
    """Ranks with equal keys together: the culprits first, then the larger groups."""
    culprits = set(report["culprits"])
    groups: dict[tuple[bool, Hashable], list[Rank]] = {}
    for rank in report["ranks"]:
        groups.setdefault((rank["rank"] not in culprits, key(rank)), []).append(rank)
    return [groups[k] for k in sorted(groups, key=lambda k: (k[0], -len(groups[k])))]


def numbers(group: list[Rank]) -> list[int]:
    return [rank["rank"] for rank in group]


def stack_sections(report: Report) -> list[list[str]]:
    """A heading and its lines, for each group of ranks with equal stacks."""
    culprits = set(report["culprits"])
    sections = []
    for group in merged(report, lambda r: tuple((f["file"], f["line"]) for f in r["stack"])):
        rank = max(group, key=lambda rank: len(rank.get("native", ())))
        if lines := whereabouts(rank, in_full=rank["rank"] in culprits):
            sections.append([capitalised(name_ranks(numbers(group))) + lines[0], *lines[1:]])
    return sections


def whereabouts(rank: Rank, in_full: bool) -> list[str]:
    """Lines about one rank. The first continues a sentence that begins with its name."""
    if rank.get("traceback") and in_full:
        lines = rank["traceback"].splitlines()
        if len(lines) > _MOST_TRACEBACK_LINES:
            lines[5 : -_MOST_TRACEBACK_LINES + 6] = ["  ..."]
        return [" raised:", *(f"    {line}" for line in lines)]
    note = rank.get("stack_note")
    if not rank["stack"]:
        return [f" has no stack: {note}."] if note and in_full else []
    lines = [f", innermost call first{f' ({note})' if note else ''}:"]
    if native := rank.get("native"):
        polling = f"; polling {' and '.join(rank['polling'])}" if rank.get("polling") else ""
        lines.append(f"    [native: {' < '.join(native)}{polling}]")
    lines += _stack(rank["stack"])
    children: dict[tuple[str, ...], list[str]] = {}
    for child in rank.get("children", ()) if in_full else ():
        if child["stack"]:
            children.setdefault(tuple(_stack(child["stack"])), []).append(str(child["pid"]))
    for stack, pids in list(children.items())[:3]:
        lines += [f"Its child, pid {', '.join(pids)}:", *stack]
    return lines


def _stack(frames: list[dict[str, Any]]) -> list[str]:
    frames = [frame for frame in frames if not frame["file"].startswith("<frozen")]
    rows = [
        [f"{os.path.basename(f['file'])}:{f['line']}", f["function"], f.get("source", "")[:100]]
        for f in frames
    ]
    # Both ends matter: what it is doing, and the program's line that led there.
    if len(rows) > _MOST_FRAMES:
        rows[_MOST_FRAMES // 2 : 1 - _MOST_FRAMES // 2] = [["...", "", ""]]
    return [f"    {line}" for line in aligned(rows)]


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


@dataclass(frozen=True)
class CallTable:
    columns: list[list[int]]  # the ranks of each
    rows: list[list[dict[str, Any] | None]]
    first_difference: int | None


def call_table(report: Report, most_columns: int, most_rows: int) -> CallTable:
    """Each rank's last calls side by side; by number, if the verdict names a collective."""
    named = report["collective"] or {}
    by_number = (
        bool(named.get("seq")) and not {"to", "from"} & named.keys() and named["op"] != "finalize"
    )

    def shown(rank: Rank) -> dict[int, dict[str, Any]]:
        calls = rank.get("calls", [])
        if not by_number:
            return dict(enumerate(calls[-most_rows:], -len(calls[-most_rows:])))
        return {
            call["seq"]: call
            for call in calls
            if call["comm"] == named["comm"]
            and named["seq"] - most_rows < call["seq"] <= named["seq"]
            and not {"to", "from"} & call.keys()
        }

    culprits = set(report["culprits"])
    groups = merged(report, lambda rank: tuple(map(_essence, shown(rank).values())))
    groups = [g for g in groups if shown(g[0]) or g[0]["rank"] in culprits][:most_columns]
    columns = [shown(group[0]) for group in groups]
    rows = [[column.get(place) for column in columns] for place in sorted(set().union(*columns))]
    # A gap above a rank's first call is only the end of its record.
    differing = (
        index
        for index, row in enumerate(rows)
        if len({_essence(call) for call in row if call}) > 1
        or (index == len(rows) - 1 and None in row)
    )
    return CallTable(list(map(numbers, groups)), rows, next(differing, None) if by_number else None)


def _essence(call: dict[str, Any]) -> Hashable:
    return (
        call["op"],
        call["seq"],
        call["label"],
        call.get("arguments"),
        call.get("to"),
        call.get("from"),
    )


def cell_text(call: dict[str, Any] | None) -> str:
    if call is None:
        return "-"
    detail = call["label"] or call.get("arguments")
    return short_call_text(call) + (f" ({detail})" if detail else "")


def host_lines(report: Report) -> list[str]:
    """The culprits' hosts come first. Versions and variables are shown where they differ."""
    culprits = set(report["culprits"])
    blamed = {rank["host"] for rank in report["ranks"] if rank["rank"] in culprits}
    hosts = sorted(report.get("hosts", []), key=lambda host: host["name"] not in blamed)
    lines: list[str] = []
    for host in hosts[:_MOST_HOSTS]:
        versions = [f"{name} {version}" for name, version in host["versions"].items()]
        lines.append(
            f"Host {host['name']}: load {host['load']} on {host['cores']} cores, "
            f"{size_text(host['memory_available_bytes'])} of "
            f"{size_text(host['memory_bytes'])} free."
        )
        details = (
            ", ".join(filter(None, [*versions, host["mpi"]])),
            " ".join(f"{name}={value}" for name, value in host["variables"].items()),
        )
        lines += [f"    {text}" for text in details if text and f"    {text}" not in lines]
    more = len(hosts) - _MOST_HOSTS
    return lines + [f"{more:,} other hosts are in report.json."] * (more > 0)
