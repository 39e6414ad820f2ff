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
_DRESSED = (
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


def are_dressed(text: Any) -> np.ndarray:
    return matches(text, _DRESSED)


def count_decimals(text: Any, mark: str) -> int:
    """The cells that are a number only if this is the decimal mark."""
    marked = text.filter(compute.match_substring(text, mark))
    decimals = matches(marked, rf"^[+-]?\d*[{mark}]\d+([eE][+-]?\d+)?$")
    return int((decimals & ~matches(marked, _THOUSANDS)).sum())


def to_numbers(text: Any, mark: str) -> Numbers:
    if mark == "." and matches(text[:1], _NUMBER.replace("MARK", "[.]")).all():
        with contextlib.suppress(pa.ArrowInvalid):  # most columns need no closer look
            if np.isfinite(values := np.asarray(text.cast(pa.float64()))).all():
                return Numbers(values, np.zeros(len(text), bool))
    good = matches(text, _NUMBER.replace("MARK", f"[{mark}]"))
    values, bad = np.full(len(text), np.nan), ~good
    values[good] = compute.replace_substring(text.filter(good), mark, ".").cast(pa.float64())
    bad[~good] = ~is_among(text.filter(~good), MISSING)
    bad |= np.isinf(values)
    return Numbers(np.where(bad, np.nan, values), bad)


@dataclass(frozen=True)
class Cells:
    """One column of a batch of rows."""

    path: Path
    name: str
    text: Any  # an array of Arrow's, in which a missing cell is the empty text
    rows: Sequence[int]  # as a spreadsheet would number them
    decimal_mark: str
    mark_is_guessed: bool

    def refusal(self, faulty: np.ndarray, problem: str, fix: str) -> UsageError:
        """About the first faulty cell."""
        value = self.text[place := int(faulty.argmax())].as_py()
        what = f"{value[:60]!r} {problem}" if value else "it is empty"
        where = f"{self.path}, row {self.rows[place]}, column {self.name!r}"
        return UsageError(f"{where}: {what}.\n{fix}")

    def numbers(self, fix: str) -> np.ndarray:
        """NaN where one is missing."""
        values, bad = to_numbers(self.text, self.decimal_mark)
        if not bad.any():
            if self.mark_is_guessed:
                self._refuse_thousands()
            return values
        if are_dressed(self.text.filter(bad))[0]:
            fix = (
                "Save numbers with no unit or thousands separator, and with one decimal mark. "
                f"This file's seems to be {self.decimal_mark!r}."
            )
        raise self.refusal(bad, "is not a plain number", fix)

    def _refuse_thousands(self) -> None:
        """Beside many numbers like 950, and with no other decimals, 1.050 is over a thousand."""
        if not compute.any(compute.match_substring(self.text, self.decimal_mark)).as_py():
            return
        grouped, hundreds = (matches(self.text, form) for form in (_THOUSANDS, r"^[+-]?\d{3}$"))
        if min(grouped.sum(), hundreds.sum()) >= REPEATED:
            fix = "Save numbers with no thousands separator."
            raise self.refusal(grouped, "seems to be in thousands, as no cell has decimals", fix)

    def spellings(self) -> tuple[list[str], np.ndarray]:
        """The distinct ones, and each cell's place among them."""
        encoded = self.text.dictionary_encode()
        distinct = [typed(text, self.decimal_mark) for text in encoded.dictionary.to_pylist()]
        return distinct, np.asarray(encoded.indices)

    def count_into(self, counts: Counter[str], chosen: np.ndarray) -> None:
        spellings, codes = self.spellings()
        for spelling, count in zip(spellings, np.bincount(codes[chosen]).tolist(), strict=False):
            if count:
                counts[spelling] += count
