"""Reads a CSV or TSV file as text, a block of rows at a time."""

import csv
import io
import itertools
import mmap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from ddp.train.data import quotes
from ddp.train.data.cells import matches
from ddp.train.data.spellings import caseless
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.report.phrases import counted

BLOCK_BYTES = 1 << 20
_BYTES_A_COLUMN = 8 << 10  # a wide table needs larger blocks to be quick
_MOST_BYTES = 64 << 20
_SEPARATORS = ",;\t|"
_ROWS_TO_FIND_HEADER = 50
_LINES_TO_FIND_HEADER = 1000
_LONGEST_CELL = 2**31 - 1
_QUOTE_FIX = 'Delete that quote, or enclose the cell in quotes and double its own: """cheap".'


class Block(NamedTuple):
    """Some rows of a file, with a column for each of its names."""

    columns: Sequence[Any]  # Arrow's arrays
    rows: Sequence[int]  # as a spreadsheet would number them


class _Header(NamedTuple):
    """The row that names the columns, and the separator between them."""

    separator: str
    row: int
    last_line: int
    names: tuple[str, ...]


class _Fit(NamedTuple):
    """How much a row looks like the header, in numbers of cells."""

    expected: int
    named: int


class SeparatedFile:
    """A CSV or TSV file.

    If any quote in it is never closed, then all its quotes are read as plain characters.
    """

    def __init__(self, path: Path, expected: Sequence[str]) -> None:
        self._path = path
        self._unclosed: int | None = None  # the offset of the first such quote
        self._header = self._find_header(expected)
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as text:
            try:
                self._spans = [*self._cut(text)]
            except quotes.UnclosedQuoteError as error:
                self._unclosed = error.offset
                self._header = self._find_header(expected)
                self._spans = [*self._cut(text)]
        self.separator = self._header.separator
        self.names = list(self._header.names)
        self._checked: set[int] = set()

    def _split(self, lines: Any, separator: str) -> Any:
        csv.field_size_limit(_LONGEST_CELL)
        if self._unclosed is None:
            return csv.reader(lines, delimiter=separator)
        return csv.reader(lines, delimiter=separator, quoting=csv.QUOTE_NONE)

    def _find_header(self, expected: Sequence[str]) -> _Header:
        """Find the row and the separator that give the most of the `expected` columns."""
        wanted = set(map(caseless, expected))
        found: dict[_Header, _Fit] = {}
        for separator in _SEPARATORS:
            with self._path.open(encoding="utf-8-sig", newline="") as file:
                reader = self._split(itertools.islice(file, _LINES_TO_FIND_HEADER), separator)
                for row, cells in enumerate(itertools.islice(reader, _ROWS_TO_FIND_HEADER), 1):
                    if self._unclosed is not None:
                        cells = quotes.unquoted(pa.array(cells, pa.string())).to_pylist()
                    names = [caseless(cell) for cell in cells if cell.strip()]
                    fit = _Fit(expected=len(wanted.intersection(names)), named=len(names))
                    found[_Header(separator, row, reader.line_num, tuple(cells))] = fit
        if not any(fit.named for fit in found.values()):
            raise UsageError(f"{self._path} is empty.\nGive it a header and a row for each sample.")
        if any(fit.expected for fit in found.values()):
            return max(found, key=lambda header: found[header])
        return max(found, key=lambda header: len(header.names))  # for the error to list its columns

    def _cut(self, text: mmap.mmap) -> Iterator[tuple[int, int, bool]]:
        """Yield each block's start and end, and whether a cell in it has line breaks."""
        separator, _, lines, names = self._header
        size = max(BLOCK_BYTES, min(BLOCK_BYTES, _BYTES_A_COLUMN) * len(names))
        start = 0
        last = len(text)
        for _ in range(lines):
            start = quotes.end_of_line(text, start)
        if self._unclosed is None:
            quotes.end_of_rows(text, 0, start, separator)
        while last > start and text[last - 1] in b"\r\n ":
            last -= 1
        while start < last:
            end = quotes.end_of_line(text, start + min(size, _MOST_BYTES))
            has_breaks = False
            if self._unclosed is None:
                end, has_breaks = quotes.end_of_rows(text, start, end, separator)
            yield start, min(end, last), has_breaks
            text.madvise(mmap.MADV_DONTNEED)
            start = end

    def blocks(self, without_blank_lines: bool) -> Iterator[Block]:
        """Yield the file's rows. A blank line that is not left out is a row of empty cells."""
        row = self._header.row + 1
        for name in self.names:
            breaks = name.count("\n")
            separators = name.count(self.separator)
            if breaks and separators >= breaks * max(len(self.names) - 1, 1):
                raise self._swallowing(row - 1, breaks + 1)
        with self._path.open("rb") as file:
            for start, end, has_breaks in self._spans:
                file.seek(start)
                data = file.read(end - start)
                columns = self._parse(data, row)
                if has_breaks and start not in self._checked:
                    if found := quotes.find_swallowed_rows(columns, self.separator):
                        place, lines = found
                        raise self._swallowing(row + place, lines)
                    self._checked.add(start)
                block = Block(columns, range(row, row + len(columns[0])))
                row += len(block.rows)
                # In a table of one column, a blank line is how an empty cell is saved.
                if without_blank_lines and len(columns) > 1:
                    block = self._without_blank_lines(block, data)
                yield block

    def _parse(self, data: bytes, first_row: int) -> list[Any]:
        uneven: list[Any] = []

        def note(found: Any) -> str:
            uneven.append(found)
            return "skip" if self._is_empty(found.text) else "error"

        places = [str(place) for place in range(len(self.names))]
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(data),
                arrow_csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=places
                ),
                arrow_csv.ParseOptions(
                    delimiter=self.separator,
                    quote_char='"' if self._unclosed is None else False,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=note,
                ),
                arrow_csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
            )
        except pa.ArrowInvalid:
            if not uneven or self._is_empty(uneven[-1].text):
                raise
            raise self._uneven_row(uneven[-1], first_row + uneven[-1].number - 1) from None
        columns = [column.combine_chunks() for column in table.columns]
        if self._unclosed is not None and b'"' in data:
            columns = [*map(quotes.unquoted, columns)]
        if uneven:
            skipped = np.zeros(len(table) + len(uneven), bool)
            skipped[[found.number - 1 for found in uneven]] = True
            order = pa.array(np.cumsum(~skipped) - 1, mask=skipped)
            columns = [column.take(order).fill_null("") for column in columns]
        return columns

    def _is_empty(self, line: str) -> bool:
        return not line.replace(self.separator, "").strip()

    def _without_blank_lines(self, block: Block, data: bytes) -> Block:
        if not (matches(block.columns[0], "^$") & matches(block.columns[-1], "^$")).any():
            return block
        lines = self._split(io.StringIO(data.decode(), newline=""), self.separator)
        kept = np.array([len(cells) > 1 for cells in lines])
        rows: Any = np.asarray(block.rows)[kept]
        return Block([column.filter(kept) for column in block.columns], rows)

    def _swallowing(self, row: int, lines: int) -> UsageError:
        return UsageError(
            f"{self._path}, row {row}: a cell begins with a quote, and so takes in {lines:,} lines "
            f"that look like rows.\n{_QUOTE_FIX} "
            "If those lines are one cell, save the table as .parquet or .jsonl."
        )

    def _uneven_row(self, found: Any, row: int) -> UsageError:
        if self._unclosed is not None and '"' in found.text:
            return UsageError(
                f"{self._path}, row {self._row_at(self._unclosed)}: a cell begins with a quote "
                f"that is never closed, and other cells rely on their quotes.\n{_QUOTE_FIX}"
            )
        fix = f"Mend or delete that row. A cell that holds {self.separator!r} needs quotes."
        if "\n" in found.text:
            fix = f"A quote at the start of a cell joins the next lines to it. {_QUOTE_FIX}"
        return UsageError(
            f"{self._path}, row {row}: it has {counted(found.actual_columns, 'cell')}, and the "
            f"header has {len(self.names)}. It begins {found.text[:60]!r}.\n{fix}"
        )

    def _row_at(self, offset: int) -> int:
        with self._path.open("rb") as file:
            lines = io.TextIOWrapper(io.BytesIO(file.read(offset + 1)), "utf-8-sig", newline="")
        return sum(1 for _ in csv.reader(lines, delimiter=self.separator))
