"""Sums up a column as its batches go by, in memory that does not grow with the table."""

import functools
import math
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from ddp.train.data.cells import Cells, are_formatted, to_numbers
from ddp.train.data.spellings import REPEATED, count_equal_values

_FIRST_CELLS = 2000
_FEW_VALUES = 12
_FEW_CODES = 20
_MOST_CODES = 100
_MOST_SPELLINGS = 300
_MOST_COUNTED = 50_000
_KEPT_COUNTS = 20_000


class Profile:
    """Statistics of one column. All but `first` cover only the chosen rows."""

    def __init__(self) -> None:
        self.rows = self.numbers = self.words = self._formatted = 0
        self.mean = self._squares = 0.0
        self.lowest = math.inf
        self.highest = -math.inf
        self.whole = True
        self.counts: Counter[str] | None = Counter()  # of the spellings, while they are few
        self.first: Any = pa.array([], pa.string())  # the cells that are filled, in order

    def add(self, cells: Cells, chosen: np.ndarray) -> None:
        if room := _FIRST_CELLS - len(self.first):
            filled = cells.text.filter(compute.not_equal(cells.text, ""))
            self.first = pa.concat_arrays([self.first, filled[:room]])
        values, bad = to_numbers(cells.text, cells.decimal_mark)
        self.rows += int(chosen.sum())
        self._add_numbers(values[chosen & ~np.isnan(values)])
        bad = bad & chosen
        if bad.any():
            self.words += int(bad.sum())
            self._formatted += int(are_formatted(cells.text.filter(bad)).sum())
        if self.counts is not None:
            cells.count_into(self.counts, chosen)
            if len(self.counts) > _MOST_SPELLINGS:
                self.counts = None

    def _add_numbers(self, values: np.ndarray) -> None:
        if not len(values):
            return
        # Merge this batch's mean and sum of squared deviations into the running ones.
        before = self.numbers
        self.numbers += len(values)
        shift = float(values.mean()) - self.mean
        share = len(values) / self.numbers
        self._squares += float(values.var()) * len(values) + shift * before * share * shift
        self.mean += shift * share
        self.lowest = min(self.lowest, float(values.min()))
        self.highest = max(self.highest, float(values.max()))
        self.whole &= bool((values == values.round()).all())

    @property
    def spread(self) -> float:
        return math.sqrt(self._squares / self.numbers)

    @functools.cached_property
    def are_numbers(self) -> bool:
        """Whether the cells are meant as numbers, so that a word among them is a mistake.

        The answer is cached, so ask only after the last `add`.
        """
        if not self.words:
            return bool(self.numbers) and not self._are_codes
        if self.counts is not None and len(self.counts) <= _FEW_VALUES:
            is_word = to_numbers(pa.array([*self.counts], pa.string()), ".").bad
            if (np.array([*self.counts.values()])[is_word] >= REPEATED).all():
                return False  # such as 0, 1, 2 and 3+
        return self.numbers + self._formatted > self.words - self._formatted

    @property
    def _are_codes(self) -> bool:
        """Whether the spelling of these numbers matters, as with 1.1 and 1.10, or 7 and 007.

        If most values have two spellings, the file merely mixes two formats.
        """
        if self.counts is None or len(self.counts) > _MOST_CODES:
            return False
        alike = count_equal_values(self.counts)
        different = len(self.counts)
        return alike > 0 and (different <= _FEW_CODES or alike < different / 2)


class SpellingCounter:
    """Counts the spellings of a column with many. If they are very many, it forgets the rarest."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        self.forgotten = 0

    def add(self, cells: Cells, chosen: np.ndarray) -> None:
        cells.count_into(self.counts, chosen)
        if len(self.counts) > _MOST_COUNTED:
            self.forgotten += len(self.counts) - _KEPT_COUNTS
            self.counts = Counter(dict(self.counts.most_common(_KEPT_COUNTS)))
