"""Reads a table's cells as text, and knows the row of each as a spreadsheet would number it."""

import csv
import difflib
import itertools
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute, json, parquet
from pyarrow import csv as arrow_csv

from ddp_watchdog.model.errors import UsageError

_SEPARATORS = ",;\t|"
_ROWS_TO_FIND_HEADER = 50
_BLOCK_BYTES = 16 << 20  # also the longest row


def folded(text: str) -> str:
    """As it is compared. A lone letter keeps its case, since `a` and `A` may be two classes."""
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    return text.casefold() if len(text) > 1 else text


def listed(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most:,} more" * (len(names) > most)
    return ", ".join(name[:40] for name in names[:most]) + more


@dataclass(frozen=True)
class Table:
    """Its rows that are not empty. A missing cell is the empty text."""

    path: Path
    columns: dict[str, Any]  # Arrow's arrays
    rows: np.ndarray
    separator: str = ""

    def find(self, name: str) -> str | None:
        """The column's name as this file spells it."""
        alike = (own for own in self.columns if folded(own).casefold() == folded(name).casefold())
        return name if name in self.columns else next(alike, None)

    def require(self, name: str) -> str:
        if found := self.find(name):
            return found
        close = difflib.get_close_matches(name, self.columns, 1)
        hint = f"Did you mean {close[0]!r}?" if close else "Check the name and the header row."
        raise UsageError(
            f"{self.path} has no column {name!r}. It has: {listed([*self.columns])}.\n{hint}"
        )

    def cells(self, name: str) -> Any:
        if (cells := self.columns[name := self.require(name)]) is None:
            raise UsageError(
                f"{self.path}: column {name!r} holds lists, records or bytes.\n"
                "Give each value a column, or leave it out with --ignore."
            )
        return cells

    def bad_cell(self, name: str, place: int, problem: str, fix: str) -> UsageError:
        value = self.cells(name)[place].as_py()
        what = f"{value[:60]!r} {problem}" if value else "it is empty"
        where = f"{self.path}, row {self.rows[place]}, column {self.require(name)!r}"
        return UsageError(f"{where}: {what}.\n{fix}")


def read_table(path: Path, expected: Sequence[str]) -> Table:
    """The header is the row that names the most `expected` columns."""
    try:
        if path.suffix.lower() == ".parquet":
            return _tidied(path, parquet.read_table(path))
        if path.suffix.lower() == ".jsonl":
            return _tidied(path, json.read_json(path, json.ReadOptions(block_size=_BLOCK_BYTES)))
        return _read_separated(path, expected)
    except (OSError, UnicodeError, csv.Error, pa.ArrowException) as error:
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            raise UsageError(f"{path} is not UTF-8 text.\nSave it as CSV UTF-8.") from None
        reason = getattr(error, "strerror", None) or str(error).splitlines()[0].rstrip(".")
        raise UsageError(f"Cannot read {path}: {reason}.\nCheck it, or save it again.") from None


def _read_separated(path: Path, expected: Sequence[str]) -> Table:
    separator, row, line, names = _find_header(path, expected)
    uneven: list[Any] = []

    def note(found: Any) -> str:
        uneven.append(found)
        return "skip" if _is_blank(found.text, separator) else "error"

    places = [str(place) for place in range(len(names))]
    try:
        table = arrow_csv.read_csv(
            path,
            arrow_csv.ReadOptions(
                use_threads=False, block_size=_BLOCK_BYTES, skip_rows=line, column_names=places
            ),
            arrow_csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=note,
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
        )
    except pa.ArrowInvalid:
        if not uneven or _is_blank((last := uneven[-1]).text, separator):
            raise
        raise UsageError(
            f"{path}, row {last.number - line + row}: it has {last.actual_columns} cells, and the "
            f"header has {len(names)}. It begins {last.text[:60]!r}.\n"
            f"Mend or delete that row. A cell that holds {separator!r} needs quotes."
        ) from None
    rows = np.arange(len(table) + len(uneven)) + row + 1
    rows = np.delete(rows, [blank.number - line - 1 for blank in uneven])
    return _tidied(path, table.rename_columns(names), rows, separator)


def _is_blank(text: str, separator: str) -> bool:
    return not text.replace(separator, "").strip()


def _find_header(path: Path, expected: Sequence[str]) -> tuple[str, int, int, list[str]]:
    """The separator, the header's row, its last line, and its cells."""
    csv.field_size_limit(_BLOCK_BYTES)
    wanted, found = {folded(name).casefold() for name in expected}, []
    for separator in _SEPARATORS:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, delimiter=separator)
            for row, cells in enumerate(itertools.islice(reader, _ROWS_TO_FIND_HEADER), start=1):
                names = [folded(cell).casefold() for cell in cells if cell.strip()]
                fit = len(wanted.intersection(names)), len(names)
                found.append((fit, (separator, row, reader.line_num, cells)))
    if not any(fit[1] for fit, _ in found):
        raise UsageError(f"{path} is empty.\nGive it a header and a row for each sample.")
    if any(fit[0] for fit, _ in found):
        return max(found, key=lambda candidate: candidate[0])[1]
    return max(found, key=lambda candidate: len(candidate[1][3]))[1]  # to list its columns


def _tidied(path: Path, table: Any, rows: np.ndarray | None = None, separator: str = "") -> Table:
    columns: dict[str, Any] = {}
    filled = np.zeros(len(table), bool)
    for name, column in zip(map(str.strip, table.column_names), table.columns, strict=True):
        if name in columns:
            raise UsageError(f"{path} has two columns named {name!r}.\nRename one of them.")
        if name and not name.startswith("__index_level_"):  # how pandas saves its row numbers
            columns[name] = cells = _as_text(column)
            if cells is not None:
                filled |= np.asarray(compute.not_equal(cells, ""))
    if not filled.any():
        raise UsageError(f"{path} has no rows below its header.\nGive it a row for each sample.")
    if not filled.all():
        columns = {name: cells and cells.filter(filled) for name, cells in columns.items()}
    rows = np.arange(1, len(table) + 1) if rows is None else rows
    return Table(path, columns, rows[filled], separator)


def _as_text(column: Any) -> Any:
    try:
        text = column.cast(pa.large_string()).combine_chunks()
    except pa.ArrowException:
        return None
    return compute.utf8_trim_whitespace(text.fill_null(""))
