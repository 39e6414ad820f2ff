"""Reads some cells of one column as numbers or as words."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from ddp.train.data.spellings import MISSING, REPEATED, typed
from ddp_watchdog.model.errors import UsageError

_NUMBER = r"^[+-]?(\d+MARK?\d*|MARK\d+)([eE][+-]?\d{1,3})?$"
_THOUSANDS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"  # or three decimals: the cell alone cannot tell
# As a spreadsheet shows a number: with groups of digits, a currency, a percent sign or brackets.
_FORMATTED = (
    r"^[(+\x{2212}-]?\p{Sc}?\pZ?[+-]?(\d{1,3}([.,'\x{2019}\pZ]\d{3})+|\d+)([.,]\d+)?"
    r"\pZ?[%\p{Sc}]?[)-]?$"
)


class Numbers(NamedTuple):
    """Cells, as far as they can be read as numbers."""

    values: np.ndarray  # NaN where a cell is missing or bad
    bad: np.ndarray


def matches(text: Any, pattern: str) -> np.ndarray:
    return np.asarray(compute.match_substring_regex(text, pattern))


def is_among(text: Any, words: Sequence[str]) -> np.ndarray:
    return np.asarray(compute.is_in(compute.utf8_lower(text), pa.array(words, text.type)))


def are_formatted(text: Any) -> np.ndarray:
    """Whether each cell is a number as a spreadsheet shows it, such as $1,200 or 15%."""
    return matches(text, _FORMATTED)


def count_decimals(text: Any, mark: str) -> int:
    """Count the cells that are a number only if `mark` is the decimal mark."""
    marked = text.filter(compute.match_substring(text, mark))
    decimals = matches(marked, rf"^[+-]?\d*[{mark}]\d+([eE][+-]?\d+)?$")
    return int((decimals & ~matches(marked, _THOUSANDS)).sum())


def to_numbers(text: Any, mark: str) -> Numbers:
    if mark == "." and matches(text[:1], _NUMBER.replace("MARK", "[.]")).all():
        with contextlib.suppress(pa.ArrowInvalid):  # most columns need no closer look
            if np.isfinite(values := np.asarray(text.cast(pa.float64()))).all():
                return Numbers(values, np.zeros(len(text), bool))
    good = matches(text, _NUMBER.replace("MARK", f"[{mark}]"))
    values = np.full(len(text), np.nan)
    bad = ~good
    values[good] = compute.replace_substring(text.filter(good), mark, ".").cast(pa.float64())
    bad[~good] = ~is_among(text.filter(~good), MISSING)
    bad |= np.isinf(values)
    return Numbers(np.where(bad, np.nan, values), bad)


@dataclass(frozen=True, kw_only=True)
class Cells:
    """One column of a batch of rows."""

    path: Path
    name: str
    text: Any  # an array of Arrow's, in which a missing cell is the empty text
    rows: Sequence[int]  # as a spreadsheet would number them
    decimal_mark: str
    mark_is_guessed: bool

    def refusal(self, faulty: np.ndarray, problem: str, fix: str) -> UsageError:
        """Return the error for the first cell that is `faulty`, with its row and column."""
        place = int(faulty.argmax())
        value = self.text[place].as_py()
        what = f"{value[:60]!r} {problem}" if value else "it is empty"
        where = f"{self.path}, row {self.rows[place]}, column {self.name!r}"
        return UsageError(f"{where}: {what}.\n{fix}")

    def numbers(self, fix: str) -> np.ndarray:
        """Read the cells as numbers, with NaN for a missing one. `fix` is an error's advice."""
        values, bad = to_numbers(self.text, self.decimal_mark)
        if not bad.any():
            if self.mark_is_guessed:
                self._refuse_thousands()
            return values
        if are_formatted(self.text.filter(bad))[0]:
            fix = (
                "Save numbers with no unit or thousands separator, and with one decimal mark. "
                f"This file's seems to be {self.decimal_mark!r}."
            )
        raise self.refusal(bad, "is not a plain number", fix)

    def _refuse_thousands(self) -> None:
        """Refuse cells like 1.050 beside many like 950, where the point must group thousands."""
        if not compute.any(compute.match_substring(self.text, self.decimal_mark)).as_py():
            return
        grouped, hundreds = (matches(self.text, form) for form in (_THOUSANDS, r"^[+-]?\d{3}$"))
        if min(grouped.sum(), hundreds.sum()) >= REPEATED:
            fix = "Save numbers with no thousands separator."
            raise self.refusal(grouped, "seems to be in thousands, as no cell has decimals", fix)

    def spellings(self) -> tuple[list[str], np.ndarray]:
        """Return the distinct spellings, and each cell's index among them."""
        encoded = self.text.dictionary_encode()
        distinct = [typed(text, self.decimal_mark) for text in encoded.dictionary.to_pylist()]
        return distinct, np.asarray(encoded.indices)

    def count_into(self, counts: Counter[str], chosen: np.ndarray) -> None:
        spellings, codes = self.spellings()
        for spelling, count in zip(spellings, np.bincount(codes[chosen]).tolist(), strict=False):
            if count:
                counts[spelling] += count
