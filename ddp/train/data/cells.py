"""Reads the cells of a table as numbers or as categories."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from ddp.train.data.table_files import Table, folded
from ddp_watchdog.model.errors import UsageError

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-")
_NUMBER = r"^[+-]?(\d+MARK?\d*|MARK\d+)([eE][+-]?\d{1,3})?$"
_THOUSANDS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"  # or three decimals: the cell alone cannot tell
# As a spreadsheet shows a number: with groups of digits, a currency, a percent sign or brackets.
_DRESSED = (
    r"^[(+\x{2212}-]?\p{Sc}?\pZ?[+-]?(\d{1,3}([.,'\x{2019}\pZ]\d{3})+|\d+)([.,]\d+)?"
    r"\pZ?[%\p{Sc}]?[)-]?$"
)
_FEW_VALUES, _REPEATED = 12, 3


class Numbers(NamedTuple):
    """A column, as far as it can be read as numbers."""

    values: np.ndarray  # NaN where a cell is missing or bad
    bad: np.ndarray


def _matches(cells: Any, pattern: str) -> np.ndarray:
    return np.asarray(compute.match_substring_regex(cells, pattern))


class Cells:
    """The columns of one file, which has one decimal mark."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.numbers = functools.cache(self._numbers)

    @functools.cached_property
    def decimal_mark(self) -> str:
        if not self.table.separator:
            return "."
        columns, proofs = self.table.columns.values(), {}
        for mark in ",.":
            marked = [cells.filter(compute.match_substring(cells, mark)) for cells in columns]
            decimals = rf"^[+-]?\d*[{mark}]\d+([eE][+-]?\d+)?$"
            proofs[mark] = sum(
                (_matches(cells, decimals) & ~_matches(cells, _THOUSANDS)).sum() for cells in marked
            )
        unproved = self.table.separator == ";" and not proofs["."]
        return "," if proofs[","] > proofs["."] or unproved else "."

    def _numbers(self, name: str) -> Numbers:
        cells, mark = self.table.cells(name), self.decimal_mark
        good = _matches(cells, _NUMBER.replace("MARK", f"[{mark}]"))
        values, bad = np.full(len(cells), np.nan), ~good
        values[good] = compute.replace_substring(cells.filter(good), mark, ".").cast(pa.float64())
        others = compute.utf8_lower(cells.filter(~good))
        bad[~good] = ~np.asarray(compute.is_in(others, pa.array(_MISSING, others.type)))
        return Numbers(values, bad | np.isinf(values))

    def are_numbers(self, name: str, rows: np.ndarray) -> bool:
        """Whether they are meant to be, so that a word among them is a mistake."""
        values, bad = (part[rows] for part in self.numbers(name))
        if not bad.any():
            return True
        words = self.table.cells(name).take(rows[bad])
        good, dressed = (~np.isnan(values)).sum(), _matches(words, _DRESSED).sum()
        rarest = compute.min(words.value_counts().field("counts")).as_py()
        few = len(self.table.cells(name).take(rows).unique()) <= _FEW_VALUES
        if few and rarest >= _REPEATED:  # such as 0, 1, 2 and 3+
            return False
        return bool(good + dressed > bad.sum() - dressed)

    def checked_numbers(self, name: str, fix: str) -> np.ndarray:
        values, bad = self.numbers(name)
        if bad.any():
            raise self._not_a_number(name, int(bad.argmax()), fix)
        return values

    def _not_a_number(self, name: str, place: int, fix: str) -> UsageError:
        if _matches(self.table.cells(name)[place : place + 1], _DRESSED)[0]:
            fix = (
                "Save numbers with no unit or thousands separator, and with one decimal mark. "
                f"This file's seems to be {self.decimal_mark!r}."
            )
        return self.table.bad_cell(name, place, "is not a plain number", fix)

    def categories(self, name: str) -> tuple[list[str], np.ndarray]:
        """The distinct spellings in the order of their first rows, and each cell's place there."""
        encoded = self.table.cells(name).dictionary_encode()
        return encoded.dictionary.to_pylist(), np.asarray(encoded.indices)

    def key(self, spelling: str) -> str:
        """Equal for the spellings of one value, such as `Yes` and `yes`, or `1` and `1.0`."""
        number = spelling.replace(self.decimal_mark, ".")
        whole, point, rest = number.partition(".")
        if point and whole.lstrip("-").isdecimal() and rest.isdecimal():
            return number.rstrip("0").rstrip(".")
        return folded(spelling)

    def category(self, spelling: str) -> str:
        return "" if spelling.lower() in _MISSING else self.key(spelling)
