"""A table in any format, as batches of cells that are text."""

import contextlib
import csv
import difflib
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from ddp.train.data.cells import Cells, count_decimals
from ddp.train.data.separated_files import Block, SeparatedFile
from ddp.train.data.spellings import caseless
from ddp.train.data.typed_files import JsonLinesFile, ParquetFile
from ddp_watchdog.model.errors import UsageError

_DECISIVE_CELLS = 1000


def listed(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(name[:40] for name in names[:most]) + more


class Table:
    """A table in a file. It holds no rows, and reads the file again for each pass over them."""

    def __init__(
        self,
        path: Path,
        expected: Sequence[str],
        with_empty_rows: bool = False,
        as_format_1: bool = False,
    ) -> None:
        """The header is the row that names the most `expected` columns."""
        self.path = path
        self._with_empty_rows = with_empty_rows
        self._file: SeparatedFile | ParquetFile | JsonLinesFile
        with _reading(path):
            if path.suffix.lower() == ".parquet":
                self._file = ParquetFile(path)
            elif path.suffix.lower() == ".jsonl":
                self._file = JsonLinesFile(path, times_as_typed=not as_format_1)
            else:
                self._file = SeparatedFile(path, expected)
        if not self._file.names:
            raise UsageError(f"{path} is empty.\nGive it named columns, and a row for each sample.")
        self.places: dict[str, int] = {}  # of the columns that have a name
        for place, name in enumerate(map(str.strip, self._file.names)):
            if name in self.places:
                raise UsageError(f"{path} has two columns named {name!r}.\nRename one of them.")
            if name and not name.startswith("__index_level_"):  # how pandas saves its row numbers
                self.places[name] = place
        self._by_caseless = {caseless(name): name for name in reversed(self.places)}

    def find(self, name: str) -> str | None:
        """Return the column's name as this file spells it, or None if it has no such column."""
        return name if name in self.places else self._by_caseless.get(caseless(name))

    def require(self, name: str) -> str:
        if found := self.find(name):
            return found
        close = difflib.get_close_matches(name, self.places, 1)
        hint = f"Did you mean {close[0]!r}?" if close else "Check the name and the header row."
        raise UsageError(
            f"{self.path} has no column {name!r}. It has: {listed([*self.places])}.\n{hint}"
        )

    @functools.cached_property
    def decimal_mark(self) -> str:
        """The file's decimal mark: the one that more cells show, or else a comma after `;`."""
        unproved = self._file.separator == ";" and not self.decimal_evidence["."]
        return "," if self.decimal_evidence[","] > self.decimal_evidence["."] or unproved else "."

    @functools.cached_property
    def decimal_evidence(self) -> Counter[str]:
        """How many cells show each mark to be the decimal one."""
        if not self._file.separator:
            return Counter({".": _DECISIVE_CELLS})
        decimal_evidence = Counter[str]()
        for batch in self.batches():
            for text in map(batch.text, self.places):
                decimal_evidence.update({mark: count_decimals(text, mark) for mark in ",."})
            if abs(decimal_evidence[","] - decimal_evidence["."]) >= _DECISIVE_CELLS:
                break
        return decimal_evidence

    def batches(self) -> Iterator["Batch"]:
        start = 0
        with _reading(self.path):
            for block in self._file.blocks(without_blank_lines=self._with_empty_rows):
                block = block if self._with_empty_rows else self._without_empty_rows(block)
                if count := len(block.rows):
                    yield Batch(self, block, slice(start, start + count))
                    start += count
        if not start:
            raise UsageError(
                f"{self.path} has no rows below its header.\nGive it a row for each sample."
            )

    def _without_empty_rows(self, block: Block) -> Block:
        filled = np.zeros(len(block.rows), bool)
        for place in self.places.values():
            if (text := _as_text(block.columns[place])) is not None:
                filled |= np.asarray(compute.not_equal(text, ""))
            if filled.all():
                return block
        rows: Any = np.asarray(block.rows)[filled]
        return Block([column.filter(filled) for column in block.columns], rows)


@dataclass(frozen=True)
class Batch:
    """Some rows that follow one another."""

    table: Table
    block: Block
    span: slice  # among all the table's rows

    def text(self, name: str) -> Any:
        name = self.table.require(name)
        text = _as_text(self.block.columns[self.table.places[name]])
        if text is None:
            raise UsageError(
                f"{self.table.path}: column {name!r} holds lists, records or bytes.\n"
                "Give each value a column, or leave it out with --ignore."
            )
        return text

    def cells(self, name: str) -> Cells:
        table = self.table
        name = table.require(name)
        return Cells(
            path=table.path,
            name=name,
            text=self.text(name),
            rows=self.block.rows,
            decimal_mark=table.decimal_mark,
            mark_is_guessed=not table.decimal_evidence[table.decimal_mark],
        )


def _as_text(column: Any) -> Any:
    try:
        text = column.cast(pa.string())
    except pa.ArrowException:
        return None
    return compute.utf8_trim_whitespace(text.fill_null("") if text.null_count else text)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError, csv.Error, pa.ArrowException) as error:
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            raise UsageError(f"{path} is not UTF-8 text.\nSave it as CSV UTF-8.") from None
        reason = getattr(error, "strerror", None) or str(error).splitlines()[0].rstrip(".")
        raise UsageError(f"Cannot read {path}: {reason}.\nCheck it, or save it again.") from None
