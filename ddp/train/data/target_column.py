"""Decides what a table's target column asks for, and turns it into targets."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ddp.train.data.cells import Cells
from ddp.train.data.table_files import folded, listed
from ddp.train.task import IGNORED
from ddp_watchdog.model.errors import UsageError

_MOST_NUMBERED_CLASSES = 20
_ROWS_A_CLASS = 3
_NOT_A_NUMBER = "Correct it, or pass --task classification if the values are classes."
_NO_TARGET = "Every row needs a target: fill it in, or delete the row."


def find_labels(cells: Cells, name: str, asked: str | None) -> tuple[tuple[str, ...], str]:
    """The classes' names, or none for regression; and the header's line about that choice."""
    if asked == "multilabel":
        raise UsageError(
            "--task multilabel needs several targets a sample, and a table has one.\n"
            "Save the data as an .npz, with a column of 0 and 1 for each label in y_train."
        )
    rows = np.arange(len(cells.table.rows))
    values, bad = cells.numbers(name)
    distinct, hint = np.unique(values[~np.isnan(values)]), ""
    if asked == "regression" or (not asked and len(distinct) and cells.are_numbers(name, rows)):
        cells.checked_numbers(name, _NOT_A_NUMBER)
        whole = bool((distinct == distinct.round()).all())
        few = len(distinct) <= max(2, min(_MOST_NUMBERED_CLASSES, len(rows) / _ROWS_A_CLASS))
        if asked or not (whole and few):
            other = "; if these are classes, pass --task classification" * (whole and not asked)
            return (), f"{name}: a number from {distinct[0]:g} to {distinct[-1]:g}{other}"
        hint = "; if these are amounts, pass --task regression" * (len(distinct) > 2)
    # Among numbers, NA marks a gap. Among words, it may well be a class.
    labels = _names(cells, name, ~np.isnan(values) if len(distinct) and not bad.any() else None)
    crowded = len(labels) > max(_MOST_NUMBERED_CLASSES, len(rows) / 2) and not asked
    if len(labels) < 2 or crowded or (asked == "binary" and len(labels) > 2):
        raise UsageError(
            f"--target: column {name!r} has {len(labels):,} different value(s) in {len(rows):,} "
            f"rows: {listed(labels, 5)}.\nChoose a column of numbers, or of classes that repeat."
        )
    targets = encode_targets(cells, name, labels)
    if lone := [labels[n] for n in np.flatnonzero(np.bincount(targets[targets >= 0]) == 1)]:
        hint += f"; in one row only, so perhaps a typo: {listed(lone, 5)}"
    return labels, f"{name}: the classes {listed(labels)}{hint}"


def _names(cells: Cells, name: str, numbered: np.ndarray | None) -> tuple[str, ...]:
    """Sorted, each in its commonest spelling."""
    spellings, codes = cells.categories(name)
    counts = Counter(codes[numbered].tolist() if numbered is not None else codes.tolist())
    names: dict[str, str] = {}
    for code, _ in counts.most_common():
        if key := cells.key(spelling := spellings[code]):
            names.setdefault(key, " ".join(spelling.split()) if key == folded(spelling) else key)
    order = sorted(names) if numbered is None else sorted(names, key=float)
    return tuple(names[key] for key in order)


def encode_targets(cells: Cells, name: str, labels: Sequence[str]) -> np.ndarray:
    """One that is missing, or is no known class, becomes IGNORED or NaN."""
    if not labels:
        return cells.checked_numbers(name, _NOT_A_NUMBER)[:, None]
    spellings, codes = cells.categories(name)
    known = {folded(label): number for number, label in enumerate(labels)}
    return np.take([known.get(cells.key(text), IGNORED) for text in spellings], codes)


def checked_targets(cells: Cells, name: str, labels: Sequence[str]) -> np.ndarray:
    targets = encode_targets(cells, name, labels)
    if (unusable := targets == IGNORED if labels else np.isnan(targets)).any():
        problem = "is no class of the training rows" if labels else "is no number"
        raise cells.table.bad_cell(name, int(unusable.argmax()), problem, _NO_TARGET)
    return targets
