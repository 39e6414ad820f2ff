"""`training.html`: a run's curves, its final metrics and its confusion matrix."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from ddp.train.common.reading import SPLITS
from ddp.train.model.scores import Evaluation

_MOST_POINTS = 300
_WIDTH = 600
_HEIGHT = 220
_CURVES = {"loss": "Loss", "accuracy": "Accuracy", "rmse": "Root mean squared error"}


class Chart(NamedTuple):
    """One chart of the page, in the coordinates of the drawing, where y points down."""

    title: str
    lines: dict[str, list[tuple[float, float]]]  # by split
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def render_page(
    run_dir: Path,
    *,
    header: Mapping[str, str],
    rows: Iterable[Mapping[str, Any]],
    weights: str,
    results: Mapping[str, Evaluation],
    labels: Sequence[str],
) -> str:
    series: dict[str, dict[str, list[tuple[int, float]]]] = {name: {} for name in _CURVES}
    for row in rows:
        for name in _CURVES:
            if row.get(name) is not None:
                series[name].setdefault(row["split"], []).append((row["step"], row[name]))
    charts = [_chart(_CURVES[name], lines) for name, lines in series.items() if lines]
    split = next(reversed(list(results)), "")  # the test set, if there is one
    confusion = results[split].confusion if split else []
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    return templates.get_template("page.html").render(
        name=run_dir.name,
        header=header,
        weights=weights,
        results=results,
        charts=charts,
        words=SPLITS,
        confusion=confusion,
        confusion_split=split,
        labels=labels or range(len(confusion)),
        width=_WIDTH,
        height=_HEIGHT,
    )


def _chart(title: str, series: Mapping[str, list[tuple[int, float]]]) -> Chart:
    """Lay out a chart. A line with many points is drawn through the means of its parts."""
    lines = {
        split: np.array([p.mean(0) for p in np.array_split(points, min(len(points), _MOST_POINTS))])
        for split, points in series.items()
    }
    values = np.concatenate([line[:, 1] for line in lines.values()])
    last = max(points[-1][0] for points in series.values())
    logarithmic = title == "Loss" and bool(0 < 20 * values.min() < values.max())
    scale, unscale = (math.log, math.exp) if logarithmic else (float, float)
    low = scale(values.min())
    high = scale(values.max())

    def place(step: float, value: float) -> tuple[float, float]:
        up = (scale(value) - low) / (high - low) if high > low else 0.5
        return round(step / last * _WIDTH, 1), round((1 - up) * _HEIGHT, 1)

    marks = {unscale(low + (high - low) * part / 4) for part in range(5)}
    steps = {round(last * part / 4) for part in range(5)}
    return Chart(
        f"{title}, on a log scale" if logarithmic else title,
        {split: [place(*point) for point in line.tolist()] for split, line in lines.items()},
        [(step / last * _WIDTH, f"{step:,}") for step in sorted(steps)],
        [(place(0, value)[1], f"{value:.4g}") for value in sorted(marks)],
    )
