"""A table's rows as compact records, which become a model's inputs a batch at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ddp.train.common.reading import Column

_CYCLE_DAYS = {"year": 365.2425, "day": 1.0}
_HARMONICS = np.arange(1, 4)
_WEEKDAYS = 7


def index_type(count: int) -> np.dtype[Any]:
    """Return the smallest signed dtype that holds an index among `count` things."""
    return np.min_scalar_type(-max(count, 1))


def field_of(column: Column) -> str:
    return "dates" if column.dates else "categories" if column.categories else "numbers"


def record_type(columns: Sequence[Column]) -> np.dtype[Any]:
    """Return the dtype of one row's record.

    Numbers are standardised, categories are indices, and dates are days. NaN marks a missing value.
    """
    most = max(len(column.categories) for column in columns)
    types: dict[str, Any] = {"numbers": "f4", "categories": index_type(most), "dates": "f8"}
    fields = [*map(field_of, columns)]
    return np.dtype([(name, kind, (fields.count(name),)) for name, kind in types.items()])


def _width(column: Column) -> int:
    """Count the inputs that a column becomes."""
    cycles = column.dates.cycles if column.dates else ()
    for_cycles = sum(_WEEKDAYS if cycle == "week" else 2 * len(_HARMONICS) for cycle in cycles)
    return len(column.categories) or 1 + column.has_gaps + for_cycles


class Expanded:
    """Behaves like the array of all rows' inputs, but expands only the rows that are indexed.

    A missing number becomes the mean, and an unknown category sets no input.
    """

    def __init__(self, records: np.ndarray, columns: Sequence[Column]) -> None:
        """`records` has a row of bytes for each row of the table."""
        self._records = np.asarray(records)
        self._type = record_type(columns)
        *starts, self._width = np.cumsum([0, *map(_width, columns)]).tolist()
        placed = [*zip(starts, columns, strict=True)]
        self._numbers, self._categories = (
            np.array([start for start, column in placed if field_of(column) == field], int)
            for field in ("numbers", "categories")
        )
        self._with_gaps = np.flatnonzero([c.has_gaps for c in columns if field_of(c) == "numbers"])
        self._dates = [(start, column) for start, column in placed if column.dates]

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> np.ndarray:
        chosen = self._records[index]
        records = np.ascontiguousarray(chosen).reshape(-1).view(self._type)
        inputs = np.zeros((len(records), self._width), np.float32)
        numbers = records["numbers"]
        missing = np.isnan(numbers)
        inputs[:, self._numbers] = np.where(missing, 0, numbers)
        inputs[:, self._numbers[self._with_gaps] + 1] = missing[:, self._with_gaps]
        places = records["categories"]
        rows, columns = np.nonzero(places >= 0)
        inputs[rows, self._categories[columns] + places[rows, columns]] = 1
        for days, (start, column) in zip(records["dates"].T, self._dates, strict=True):
            inputs[:, start : start + _width(column)] = _date_inputs(days, column)
        return inputs.reshape(*chosen.shape[:-1], self._width)


def _date_inputs(days: np.ndarray, column: Column) -> np.ndarray:
    """Return each date's inputs: its trend, whether it is missing, and its place in each cycle."""
    days = days[:, None]
    parts = [(days - column.mean) / column.scale]
    if column.has_gaps:
        parts.append(np.isnan(days))
    for cycle in column.dates.cycles if column.dates else ():
        if cycle == "week":
            parts.append(np.floor(days) % _WEEKDAYS == np.arange(_WEEKDAYS))
        else:
            angles = 2 * np.pi * (days / _CYCLE_DAYS[cycle] % 1) * _HARMONICS
            parts += [np.sin(angles), np.cos(angles)]
    joined = np.hstack(parts)
    return np.where(np.isnan(joined), 0, joined)
