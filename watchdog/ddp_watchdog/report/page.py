"""A report as one self-contained page. It has no script, and every value in it is escaped."""

import math
from html import escape
from typing import Any

from ddp_watchdog.report import views
from ddp_watchdog.report.build import Report
from ddp_watchdog.report.phrases import call_text, rank_ranges

_MOST_ROWS, _MOST_CALLS, _MOST_NODES, _MOST_STACKS = 24, 7, 12, 20
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem;
  color: #1c2330; background: #fff }
h1 { font-size: 1.35rem; overflow-wrap: anywhere } h2 { font-size: 1.05rem; margin-top: 1.8rem }
pre { background: #f4f5f7; padding: .7rem; overflow-x: auto; font-size: 13px }
.advice { border-left: 4px solid #2563a8; background: #eef4fb; padding: .5rem 2rem }
.wide { overflow-x: auto } table { border-spacing: 3px; font-size: 12.5px }
th { text-align: right; padding-right: .5rem; white-space: nowrap } td { padding: .25rem .5rem }
small { display: block; color: #4a5568 } .done { background: #e3e8ee } .open { background: #fde7b0 }
td.culprit { background: #f9d0cc } th.culprit { color: #b3261e }
td.first { outline: 2px solid #1c2330 }
svg { width: 100%; max-width: 640px; font-size: 14px } svg text { text-anchor: middle }
svg rect { fill: #fde7b0; stroke: #8a6d1a } svg rect.culprit { fill: #f9d0cc; stroke: #b3261e }
svg .edge { fill: none; stroke: #4a5568; stroke-width: 1.5; marker-end: url(#tip) }
"""


def render_html(report: Report) -> str:
    stacks = ["\n".join(lines) for lines in views.stack_sections(report)[:_MOST_STACKS]]
    sections = {
        "Timeline": _timeline(report),
        "Who waits for whom": _graph(report),
        "Stacks": "".join(_tag("pre", stack) for stack in stacks),
        "Hosts": _tag("pre", "\n".join(hosts)) if (hosts := views.host_lines(report)) else "",
    }
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            _tag("title", f"ddp: {report['cause']}"),
            f"<style>{_STYLE}</style>",
            _tag("h1", report["summary"]),
            *(_tag("p", line) for line in report.get("evidence", [])),
            f'<ul class="advice">{"".join(_tag("li", line) for line in report["advice"])}</ul>',
            *(f"<h2>{title}</h2>{body}" for title, body in sections.items() if body),
            "</html>\n",
        ]
    )


def _tag(name: str, text: object) -> str:
    return f"<{name}>{escape(str(text))}</{name}>"


def _ranks_text(ranks: list[int]) -> str:
    return escape(f"rank{'s' * (len(ranks) > 1)} {rank_ranges(ranks)}")


def _timeline(report: Report) -> str:
    table, culprits = views.call_table(report, _MOST_ROWS, _MOST_CALLS), set(report["culprits"])
    if not table.rows:
        return ""
    lines = []
    for column, ranks in enumerate(table.columns):
        blamed = ranks[0] in culprits
        cells = (
            _cell(row[column], blamed, index == table.first_difference)
            for index, row in enumerate(table.rows)
        )
        heading = f'<th class="{"culprit" * blamed}">{_ranks_text(ranks)}</th>'
        lines.append(f"<tr>{heading}{''.join(cells)}</tr>")
    return (
        "<p>The last calls, oldest first. Yellow is still waiting, red is a culprit's, "
        "and the outline marks the first difference.</p>"
        f'<div class="wide"><table>{"".join(lines)}</table></div>'
    )


def _cell(call: dict[str, Any] | None, blamed: bool, first_difference: bool) -> str:
    outline = " first" * first_difference
    if call is None:
        text = "never entered" if first_difference else ""
        return f'<td class="{"culprit" * bool(blamed and text)}{outline}">{text}</td>'
    ended = call.get("ended_s", 0)
    style = "open" if ended is None else "done"
    if blamed and (first_difference or ended is None):
        style = "culprit"
    time = "waiting" if ended is None else f"{1000 * (ended - call.get('started_s', 0)):.3g} ms"
    return (
        f'<td class="{style}{outline}" title="{escape(call_text(call))}">'
        f"{escape(views.cell_text(call))}<small>{time}</small></td>"
    )


def _graph(report: Report) -> str:
    """Ranks with the same part in every wait are one box. The boxes stand on an ellipse."""
    waits, culprits = report.get("wait_for", []), set(report["culprits"])
    parts: dict[int, list[tuple[str, int]]] = {}
    for index, wait in enumerate(waits):
        for side in ("ranks", "need"):
            for rank in wait[side]:
                parts.setdefault(rank, []).append((side, index))
    boxes: dict[tuple[bool, tuple[tuple[str, int], ...]], list[int]] = {}
    for rank in sorted(parts):
        boxes.setdefault((rank not in culprits, tuple(parts[rank])), []).append(rank)
    shown = sorted(boxes, key=lambda key: (key[0], boxes[key][0]))[:_MOST_NODES]
    if not shown:
        return ""
    height = 70 if len(shown) <= 2 else 320
    angles = (2 * math.pi * index / len(shown) for index in range(len(shown)))
    places = [
        (320 + 230 * math.cos(a), height / 2 + (height / 2 - 25) * math.sin(a)) for a in angles
    ]
    shapes = [
        _arrow(start, end)
        for source, start in zip(shown, places, strict=True)
        for target, end in zip(shown, places, strict=True)
        if source != target
        and any(("need", index) in target[1] for side, index in source[1] if side == "ranks")
    ]
    for key, (x, y) in zip(shown, places, strict=True):
        shapes.append(
            f'<rect class="{"" if key[0] else "culprit"}" x="{x - 65:.0f}" y="{y - 16:.0f}" '
            f'width="130" height="32" rx="6"/>'
            f'<text x="{x:.0f}" y="{y + 5:.0f}">{_ranks_text(boxes[key])}</text>'
        )
    left_out = f" {len(boxes) - len(shown):,} more boxes are left out." * (len(boxes) > len(shown))
    return (
        f"<p>An arrow points from waiting ranks to the ranks that they need.{left_out}</p>"
        f'<svg viewBox="0 0 640 {height}" role="img" aria-label="The wait-for graph">'
        '<marker id="tip" viewBox="0 0 8 8" refX="7" refY="4" markerWidth="7" markerHeight="7" '
        f'orient="auto"><path d="M0 0L8 4L0 8z" fill="#4a5568"/></marker>{"".join(shapes)}</svg>'
    )


def _arrow(start: tuple[float, float], end: tuple[float, float]) -> str:
    """From the edge of one box to the edge of the other, bowed so that opposite ones part."""
    dx, dy = end[0] - start[0], end[1] - start[1]
    inset = min(70 / max(abs(dx), 1), 21 / max(abs(dy), 1), 0.45)
    x1, y1 = start[0] + dx * inset, start[1] + dy * inset
    x2, y2 = end[0] - dx * inset, end[1] - dy * inset
    bow_x, bow_y = (x1 + x2) / 2 + dy * 0.06, (y1 + y2) / 2 - dx * 0.06
    return f'<path class="edge" d="M{x1:.0f} {y1:.0f}Q{bow_x:.0f} {bow_y:.0f} {x2:.0f} {y2:.0f}"/>'
