"""A report as text. The first three lines are enough for someone who reads no further."""

import re

from ddp_watchdog.model.evidence import Frame
from ddp_watchdog.model.frames import is_users_file, line_text, place_text, telling_frame
from ddp_watchdog.report import views
from ddp_watchdog.report.phrases import rank_ranges
from ddp_watchdog.report.record import Report

_MOST_STACKS = 3
_MOST_COLUMNS, _MOST_CALLS = 3, 4
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def render(report: Report) -> str:
    evidence, advice = report.evidence, report.advice
    stacks = views.stack_sections(report.ranks, report.culprits)
    if len(stacks) > _MOST_STACKS:
        stacks[_MOST_STACKS:] = [
            [f"{len(stacks) - _MOST_STACKS:,} other stacks are in report.json."]
        ]
    sections = [
        [f"ddp: {report.summary}", *evidence[:1], *(f"Try: {line}" for line in advice[:1])],
        [*evidence[1:], *advice[1:]],
        ["The lines that show it:", *quotes] if (quotes := views.quote_lines(report)) else [],
        *stacks,
        _last_calls(report),
        [*views.job_lines(report), *views.host_lines(report)],
    ]
    return printable("\n\n".join("\n".join(section) for section in sections if section))


def closing_lines(report: Report) -> str:
    """The verdict again, for the end of a job's output, where a person looks first.

    It is empty where we refused the job's input, for which one message is enough.
    """
    if any(rank.failure == "refusal" for rank in report.blamed):
        return ""
    lines = [f"In short: {report.summary}", *report.evidence[:1]]
    for rank in (report.blamed or report.ranks)[:1]:
        line = telling_frame(tuple(Frame(f.file, f.line, f.function) for f in rank.stack))
        if line and is_users_file(line.file) and line_text(line) not in " ".join(lines):
            lines.append(f"Rank {rank.rank} was at {place_text(line)}.")
    return printable("\n".join([*lines, *(f"Try: {line}" for line in report.advice[:1])]))


def printable(text: str) -> str:
    """Labels and messages come from the user's data, and must not steer the terminal."""
    return _CONTROL_CHARACTERS.sub("?", text)


def _last_calls(report: Report) -> list[str]:
    table = views.call_table(report, _MOST_COLUMNS, _MOST_CALLS)
    if not table.rows:
        return []
    rows = [
        ["  ", *(f"{'ranks' if len(c) > 1 else 'rank'} {rank_ranges(c)}" for c in table.columns)]
    ]
    for index, row in enumerate(table.rows):
        rows.append([" >" if index == table.first_difference else "", *map(views.cell_text, row)])
    marked = "" if table.first_difference is None else " (> marks the first difference)"
    return [f"Last calls{marked}:", *views.aligned(rows)]
