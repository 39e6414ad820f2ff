"""A run as one self-contained page. It has no script, and the template escapes every value."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from ddp_watchdog.model.finding import Finding
from ddp_watchdog.model.trends import Part
from ddp_watchdog.report import phrases, views
from ddp_watchdog.report.findings import SHARES, ranks_to_show, shares_of
from ddp_watchdog.report.record import Report

_MOST_ROWS = 24
_MOST_CALLS = 7
_MOST_NODES = 12
_MOST_STACKS = 20
_MOST_STRIPS = 32

_Point = tuple[float, float]


def render_html(
    report: Report | None,
    findings: Sequence[Finding] = (),
    times: Mapping[int, Sequence[Part]] | None = None,
) -> str:
    """A healthy job has no report."""
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    return templates.get_template("page.html").render(
        report=report,
        views=views,
        phrases=phrases,
        findings=findings,
        chart=times and _time_chart(times),
        table=report and views.call_table(report, _MOST_ROWS, _MOST_CALLS),
        graph=report and _graph(report),
        stacks=report and views.stack_sections(report.ranks, report.culprits)[:_MOST_STACKS],
    )


def _time_chart(times: Mapping[int, Sequence[Part]]) -> dict[str, Any]:
    """Lay out a strip for each rank. Time runs from left to right, and shares are stacked."""
    shown = ranks_to_show(times, _MOST_STRIPS)
    longest_s = max(sum(part.seconds for part in times[rank]) for rank in shown)
    strips = []
    for rank in shown:
        boxes = []  # each is the place of its share, then x, y, width and height in percent
        left = 0.0
        for part in times[rank]:
            width = 100 * part.seconds / longest_s
            top = 100.0
            for place, share in enumerate(shares_of([part])):
                top -= 100 * share
                if share:
                    boxes.append((place, *(round(n, 2) for n in (left, top, width, 100 * share))))
            left += width
        strips.append({"rank": rank, "boxes": boxes, "shares": shares_of(times[rank])})
    hidden = len(times) - len(shown)
    return {"names": SHARES, "strips": strips, "seconds": longest_s, "hidden": hidden}


def _graph(report: Report) -> dict[str, Any]:
    """Lay out the wait-for graph on an ellipse. Ranks that are alike in every wait share a box."""
    parts: dict[int, list[tuple[str, int]]] = {}
    for index, wait in enumerate(report.wait_for):
        for side in ("ranks", "need"):
            for rank in getattr(wait, side):
                parts.setdefault(rank, []).append((side, index))
    boxes: dict[tuple[bool, tuple[tuple[str, int], ...]], list[int]] = {}
    culprits = set(report.culprits)
    for rank in sorted(parts):
        boxes.setdefault((rank not in culprits, tuple(parts[rank])), []).append(rank)
    shown = sorted(boxes, key=lambda key: (key[0], boxes[key][0]))[:_MOST_NODES]
    height = 70 if len(shown) <= 2 else 320
    angles = {key: 2 * math.pi * index / len(shown) for index, key in enumerate(shown)}
    places = {
        key: (320 + 230 * math.cos(angle), height / 2 + (height / 2 - 25) * math.sin(angle))
        for key, angle in angles.items()
    }
    arrows = [
        _arrow(places[source], places[target])
        for source, target in itertools.permutations(shown, 2)
        if any(("need", index) in target[1] for side, index in source[1] if side == "ranks")
    ]
    drawn = [(boxes[key], *map(round, places[key])) for key in shown]
    return {"height": height, "arrows": arrows, "boxes": drawn, "hidden": len(boxes) - len(shown)}


def _arrow(start: _Point, end: _Point) -> str:
    """Return the SVG path between two boxes, curved so that opposite arrows do not overlap."""
    dx = end[0] - start[0]
    dy = end[1] - start[1]
    inset = min(70 / max(abs(dx), 1), 21 / max(abs(dy), 1), 0.45)
    x1 = start[0] + dx * inset
    y1 = start[1] + dy * inset
    x2 = end[0] - dx * inset
    y2 = end[1] - dy * inset
    bow_x = (x1 + x2) / 2 + dy * 0.06
    bow_y = (y1 + y2) / 2 - dx * 0.06
    return f"M{x1:.0f} {y1:.0f}Q{bow_x:.0f} {bow_y:.0f} {x2:.0f} {y2:.0f}"
