"""A report as text. The first line is enough for someone who reads no further."""

import os
import re
from typing import Any

from ddp_watchdog.phrases import capitalised, name_ranks
from ddp_watchdog.report import Report

_MOST_FRAMES = 12
_MOST_STACKS = 4
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def render(report: Report) -> str:
    sections = [
        [f"ddp: {report['summary']}", *report.get("evidence", [])],
        ["What to do:", *(f"  - {line}" for line in report["advice"])],
        *_culprit_sections(report),
    ]
    text = "\n\n".join("\n".join(section) for section in sections)
    # Labels and messages come from the user's data, and must not steer the terminal.
    return _CONTROL_CHARACTERS.sub("?", text)


def _culprit_sections(report: Report) -> list[list[str]]:
    culprits = set(report["culprits"])
    alike: dict[tuple[str, ...], list[int]] = {}
    for rank in report["ranks"]:
        if rank["rank"] in culprits and (lines := _whereabouts(rank)):
            alike.setdefault(tuple(lines), []).append(rank["rank"])
    sections = [
        [f"{capitalised(name_ranks(ranks))}{lines[0]}", *lines[1:]]
        for lines, ranks in alike.items()
    ]
    if len(sections) > _MOST_STACKS:
        sections[_MOST_STACKS:] = [["The other culprits' stacks are in report.json."]]
    return sections


def _whereabouts(rank: dict[str, Any]) -> list[str]:
    """Lines about one rank. The first continues a sentence that begins with its name."""
    if rank.get("traceback"):
        return [" raised:", *(f"    {line}" for line in rank["traceback"].splitlines())]
    note = rank.get("stack_note")
    if not rank["stack"]:
        return [f" has no stack: {note}."] if note else []
    lines = [f", innermost call first{f' ({note})' if note else ''}:", *_stack(rank["stack"])]
    children: dict[tuple[str, ...], list[str]] = {}
    for child in rank["children"]:
        if child["stack"]:
            children.setdefault(tuple(_stack(child["stack"])), []).append(str(child["pid"]))
    for stack, pids in children.items():
        lines += [f"Its child, pid {', '.join(pids)}:", *stack]
    return lines


def _stack(frames: list[dict[str, Any]]) -> list[str]:
    frames = [frame for frame in frames if not frame["file"].startswith("<frozen")]
    rows = [
        (f"{os.path.basename(f['file'])}:{f['line']}", f["function"], f.get("source", ""))
        for f in frames[:_MOST_FRAMES]
    ]
    widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
    lines = [f"    {a:{widths[0]}}  {b:{widths[1]}}  {source}".rstrip() for a, b, source in rows]
    if len(frames) > _MOST_FRAMES:
        lines.append(f"    ... and {len(frames) - _MOST_FRAMES} more")
    return lines
