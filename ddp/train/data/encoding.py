"""Turns the batches of one file into records, as a run's columns say."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from ddp.train.common.reading import Column, Reading
from ddp.train.data.cells import Cells
from ddp.train.data.columns import scan
from ddp.train.data.dates import DateColumn
from ddp.train.data.records import field_of, record_type
from ddp.train.data.spellings import UNKNOWN, Vocabulary
from ddp.train.data.table_files import Batch, Table
from ddp_watchdog.report.phrases import first_few

_FIX = "Correct it, empty it if the value is unknown, or leave the column out with --ignore."
_MOST_EXAMPLES = 3


class Encoder:
    """Encodes a table's batches, and counts the cells that match no known category."""

    def __init__(
        self, table: Table, reading: Reading, dates: Mapping[str, DateColumn] | None = None
    ) -> None:
        """`dates` are those of this table, if it has been read for them already."""
        self._columns = reading.columns
        for column in self._columns:
            table.require(column.name)
        self._dates = _read_dates(table, reading) if dates is None else dates
        self._vocabularies = {
            column.name: Vocabulary(column.categories, reading.as_format_1, are_classes=False)
            for column in self._columns
            if column.categories
        }
        self._rows = 0
        self._unknown = Counter[str]()
        self._examples = defaultdict[str, dict[str, None]](dict)

    def encode(self, batch: Batch) -> np.ndarray:
        """Return the record of each row of the batch, as a row of bytes."""
        records = np.empty(len(batch.block.rows), record_type(self._columns))
        places = Counter[str]()
        for column in self._columns:
            field = field_of(column)
            records[field][:, places[field]] = self._values(column, batch.cells(column.name))
            places[field] += 1
        self._rows += len(records)
        as_bytes: np.ndarray = records.view(np.uint8).reshape(len(records), -1)
        return as_bytes

    def _values(self, column: Column, cells: Cells) -> np.ndarray:
        if column.dates:
            return self._dates[column.name].encode(cells, column.dates)
        if not column.categories:
            standardised: np.ndarray = (cells.numbers(_FIX) - column.mean) / column.scale
            return standardised
        spellings, codes = cells.spellings()
        places = np.array([*map(self._vocabularies[column.name].place, spellings)])
        unknown = (places == UNKNOWN) & np.array([*map(bool, spellings)])
        self._unknown[column.name] += int(unknown[codes].sum())
        if len(examples := self._examples[column.name]) <= _MOST_EXAMPLES:
            examples |= {repr(spellings[code][:40]): None for code in np.flatnonzero(unknown)}
        of_cells: np.ndarray = places[codes]
        return of_cells

    def describe_unknown(self) -> list[str]:
        return [
            f"Column {name!r}: {count:,} of {self._rows:,} cells were unknown to the model, "
            f"which predicted without them: {first_few(self._examples[name], _MOST_EXAMPLES)}"
            for name, count in self._unknown.items()
            if count
        ]


def _read_dates(table: Table, reading: Reading) -> dict[str, DateColumn]:
    trained = {column.name: column.dates for column in reading.columns if column.dates}
    dates = {name: DateColumn() for name in trained}
    scan(table, dates)
    for name, column in dates.items():
        column.follow(trained[name])
    return dates
