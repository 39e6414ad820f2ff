"""Decides from the training rows how each column becomes inputs, and makes those inputs."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ddp.train.data.cells import Cells
from ddp.train.data.table_files import listed
from ddp.train.reading import Column
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.report.phrases import first_few

_MOST_CATEGORIES = 100
_SURELY_CATEGORIES = 20
_MOST_NAMED = 40
_FIX = "Correct it, empty it if the value is unknown, or leave the column out with --ignore."


def fit_columns(
    cells: Cells, names: Sequence[str], rows: np.ndarray
) -> tuple[tuple[Column, ...], dict[str, str]]:
    """Also returns the header's lines about them."""
    columns: list[Column] = []
    said: dict[str, list[str]] = {"numbers": [], "categories": [], "left out": []}
    for name in names:
        is_number = cells.are_numbers(name, rows)
        column, remark = (_fit_numbers if is_number else _fit_categories)(cells, name, rows)
        columns += filter(None, [column])
        heading = "left out" if not column else "numbers" if is_number else "categories"
        said[heading].append(name + f" ({remark})" * bool(remark))
    if not columns:
        raise UsageError(
            f"{cells.table.path} has no column to learn from"
            + f": {listed(said['left out'])}" * bool(names)
            + ".\nGive it numbers or categories. For text, use --text COLUMN --model hf:NAME."
        )
    notes = {heading: first_few(texts, _MOST_NAMED) for heading, texts in said.items() if texts}
    return tuple(columns), notes


def _fit_numbers(cells: Cells, name: str, rows: np.ndarray) -> tuple[Column | None, str]:
    everyone = cells.checked_numbers(name, _FIX)
    known = everyone[rows][~np.isnan(everyone[rows])]
    if not len(known):
        return None, "empty"
    gaps = len(rows) - len(known)
    mean, spread = float(known.mean()), float(known.std())
    scale = spread if spread > 1e-12 * abs(mean) else 1.0
    counts_rows = len(everyone) > _SURELY_CATEGORIES and (np.diff(everyone) == 1).all()
    remark = "it counts the rows: consider --ignore" if counts_rows else ""
    return Column(name, (), mean, scale, bool(gaps)), f"{gaps:,} missing" if gaps else remark


def _fit_categories(cells: Cells, name: str, rows: np.ndarray) -> tuple[Column | None, str]:
    spellings, codes = cells.categories(name)
    counts = Counter[str]()
    for spelling, count in zip(spellings, np.bincount(codes[rows]).tolist(), strict=False):
        if count:
            counts[cells.category(spelling)] += count
    if len(counts) > max(_SURELY_CATEGORIES, (len(rows) - counts[""]) / 2):
        return None, "text that seldom repeats"
    kept = tuple(key for key, _ in counts.most_common(_MOST_CATEGORIES))
    rest = f" of {len(counts):,}" * (len(counts) > len(kept))
    return Column(name, kept), f"{len(kept)}{rest}"


def encode(cells: Cells, columns: Sequence[Column]) -> np.ndarray:
    """A number is standardised, and missing is the mean. An unknown category sets no input."""
    widths = [len(column.categories) or 1 + column.has_gaps for column in columns]
    inputs = np.zeros((len(cells.table.rows), sum(widths)), np.float32)
    for column, part in zip(columns, np.hsplit(inputs, np.cumsum(widths)[:-1]), strict=True):
        if column.categories:
            spellings, codes = cells.categories(column.name)
            known = {key: place for place, key in enumerate(column.categories)}
            places = np.array([known.get(cells.category(text), -1) for text in spellings])[codes]
            part[places >= 0, places[places >= 0]] = 1
        else:
            values = cells.checked_numbers(column.name, _FIX)
            part[:, 0] = np.nan_to_num((values - column.mean) / column.scale)
            part[:, 1:] = np.isnan(values)[:, None]
    return inputs
