"""Decides what a table's target column asks for, and turns it into targets."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ddp.train.common.reading import Reading
from ddp.train.common.task import IGNORED
from ddp.train.data.cells import Cells
from ddp.train.data.identifiers import words_of
from ddp.train.data.profiles import Profile
from ddp.train.data.records import index_type
from ddp.train.data.spellings import MISSING, UNKNOWN, Vocabulary, caseless, merge
from ddp.train.data.table_files import listed
from ddp_watchdog.model.errors import UsageError

_MOST_NUMBERED_CLASSES = 20
_ROWS_A_CLASS = 3
_NAMES_CLASSES = re.compile(r"(.* )?(class|label|category|species|type|id)(es|s)?")
_NOT_A_NUMBER = "Correct it, or pass --task classification if the values are classes."
_NO_TARGET = "Every row needs a target: fill it in, or delete the row."


def find_labels(column: Sequence[Cells], asked: str | None) -> tuple[tuple[str, ...], str]:
    """Return the classes' names, or none for regression, and a line about that for the header."""
    if asked == "multilabel":
        raise UsageError(
            "--task multilabel needs several targets a sample, and a table has one.\n"
            "Save the data as an .npz, with a column of 0 and 1 for each label in y_train."
        )
    name = column[0].name
    profile = Profile()
    hint = ""
    for cells in column:
        profile.add(cells, np.ones(len(cells.rows), bool))
    if asked == "regression" or (not asked and profile.numbers and profile.are_numbers):
        if profile.words:
            for cells in column:
                cells.numbers(_NOT_A_NUMBER)  # which refuses the first word, with its row
        if asked or not _are_numbered_classes(name, profile):
            unsure = profile.whole and not asked
            other = "; if these are classes, pass --task classification" if unsure else ""
            return (), f"{name}: a number from {profile.lowest:g} to {profile.highest:g}{other}"
        if profile.highest > profile.lowest + 1:
            hint = "; if these are amounts, pass --task regression"
    counts = Counter[str]()
    for cells in column:
        cells.count_into(counts, np.ones(len(cells.rows), bool))
    counts = merge(counts)
    # Among numbers, NA marks a gap. Among words or codes, it may well be a class.
    numbered = profile.are_numbers and not profile.words
    names = [text for text in counts if text and not (numbered and text.lower() in MISSING)]
    labels = tuple(sorted(names, key=lambda n: (_amount(n) if numbered else 0, caseless(n), n)))
    crowded = len(labels) > max(_MOST_NUMBERED_CLASSES, profile.rows / 2) and not asked
    if len(labels) < 2 or crowded or (asked == "binary" and len(labels) > 2):
        raise UsageError(
            f"--target: column {name!r} has {len(labels):,} different value(s) in "
            f"{profile.rows:,} rows: {listed(labels, 5)}.\n"
            "Choose a column of numbers, or of classes that repeat."
        )
    if profile.numbers == profile.rows and not (numbered or asked):
        hint = "; if these are amounts, pass --task regression"
    if lone := [label for label in labels if counts[label] == 1]:
        hint += f"; in one row only, so perhaps a typo: {listed(lone, 5)}"
    return labels, f"{name}: the classes {listed(labels)}{hint}"


def _are_numbered_classes(name: str, profile: Profile) -> bool:
    """Whether a column of numbers holds classes.

    It does if it has a few whole numbers that repeat. It may have more if they count from 0 or 1,
    and its name is like `class` or `label`.
    """
    values = {_amount(text) for text in profile.counts or () if text.lower() not in MISSING}
    most = profile.rows / _ROWS_A_CLASS
    few = 0 < len(values) <= max(2, min(_MOST_NUMBERED_CLASSES, most))
    counted = profile.lowest in (0, 1) and profile.highest <= most
    counted &= profile.counts is None or len(values) == profile.highest - profile.lowest + 1
    return profile.whole and (few or (counted and bool(_NAMES_CLASSES.fullmatch(words_of(name)))))


def _amount(text: str) -> float:
    return float(text.replace(",", "."))


class Targets:
    """Turns the cells of the target column into class numbers or values."""

    def __init__(self, reading: Reading) -> None:
        self._labels = reading.labels
        self._vocabulary = Vocabulary(reading.labels, reading.as_format_1, are_classes=True)

    def encode(self, cells: Cells) -> np.ndarray:
        """Return the targets. A missing one is IGNORED or NaN, and a new class is UNKNOWN."""
        if not self._labels:
            return cells.numbers(_NOT_A_NUMBER)[:, None]
        spellings, codes = cells.spellings()
        places = np.array([*map(self._place, spellings)], index_type(len(self._labels)))
        return places.take(codes)

    def _place(self, text: str) -> int:
        place = self._vocabulary.place(text)
        return IGNORED if place == UNKNOWN and text.lower() in MISSING else place

    def checked(self, cells: Cells) -> np.ndarray:
        """Return the targets, and refuse any that is missing or of a new class."""
        targets = self.encode(cells)
        unusable = targets < 0 if self._labels else np.isnan(targets)
        if unusable.any():
            problem = "is no class of the training rows" if self._labels else "is no number"
            raise cells.refusal(unusable, problem, _NO_TARGET)
        return targets
