"""Reads a column of dates. Telling the day from the month may take all of its cells."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from ddp.train.common.reading import Column, Dates
from ddp.train.data.cells import Cells, is_among
from ddp.train.data.day_spellings import (
    CERTAIN,
    DAY_FIRST,
    MONTH_FIRST,
    YEAR_FIRST,
    Day,
    day_number,
    full_year,
    may_be_no_date,
    may_be_version,
    readings,
)
from ddp.train.data.spellings import MISSING
from ddp_watchdog.model.errors import UsageError

_PARTS = (
    r"(?s)^(?P<day>.*?)(?:(?:t|_|,? +(?:at )?)(?P<hour>[01]?\d|2[0-4]):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-6]\d)(?:[.,]\d+)?)?\pZ*(?:(?P<half>[ap])\.?m\.?)?"
    r" *(?P<zone>z|(?:utc|gmt)?[+-]\d\d?:?(?:\d\d)?|[a-z]{2,3}t|utc)?(?: utc)?)?$"
)
_OFFSET = re.compile(r"([+-])(\d\d?):?(\d\d)?$")
_DAY_S = 86_400
_DAYS_FOR_CYCLE = {"week": 6, "year": 360}  # the span that the dates need for each cycle
_USUAL_FIRST_YEAR = 1950
_FIRST_LOOK = 50
_FEW_VERSIONS = 20
_FIX = "Write it like 2024-12-31, empty it if it is unknown, or leave the column out with --ignore."


class _Parts(NamedTuple):
    """Cells, taken apart."""

    days: list[str]  # the distinct spellings, of which the empty one is a missing date
    codes: np.ndarray  # each cell's place among them
    seconds: np.ndarray
    zones: np.ndarray  # in minutes ahead of UTC, or NaN


def _take_apart(text: Any) -> _Parts:
    encoded = text.dictionary_encode()
    distinct = compute.utf8_lower(encoded.dictionary)
    cells = np.asarray(encoded.indices)
    distinct = compute.if_else(is_among(distinct, (*MISSING, "nat")), "", distinct)
    parts = compute.extract_regex(distinct, _PARTS)
    hour, minute, second = (
        np.asarray(compute.utf8_lpad(parts.field(name), 1, "0").cast(pa.int64()))
        for name in ("hour", "minute", "second")
    )
    for half, start in (("a", 0), ("p", 12)):
        hour = np.where(compute.equal(parts.field("half"), half), hour % 12 + start, hour)
    days, zones = (parts.field(name).dictionary_encode() for name in ("day", "zone"))
    offsets = np.array([*map(_offset, zones.dictionary.to_pylist())])[np.asarray(zones.indices)]
    seconds = 3600 * hour + 60 * minute + second
    codes = np.asarray(days.indices)
    return _Parts(days.dictionary.to_pylist(), codes[cells], seconds[cells], offsets[cells])


def _offset(zone: str) -> float:
    """Return a time zone's minutes ahead of UTC, or NaN if they are unknown."""
    if found := _OFFSET.search(zone):
        sign, hours, minutes = found.groups()
        offset = 60 * int(hours) + int(minutes or 0)
        return -offset if sign == "-" else offset
    return 0 if zone in ("z", "utc", "gmt") else np.nan


def are_dates(text: Any) -> bool:
    """Whether these cells are meant as dates, so that any other value among them is a mistake."""
    for some in (text[:_FIRST_LOOK], text):
        days, codes, _, _ = _take_apart(some)
        if not any(valid := [bool(readings(day)) for day in days]):
            return False
    if len(days) <= _FEW_VERSIONS and any(map(may_be_version, days)):
        return False
    counts = np.bincount(codes)
    filled = np.array([*map(bool, days)])
    sure = np.array(valid) & ~np.array([*map(may_be_no_date, days)])
    # Where a spelling may be something else, only a whole column of them is convincing.
    return bool((filled == valid).all() or counts[sure].sum() > counts[filled].sum() / 2)


class DateColumn:
    """The dates in one column of one file.

    `add` all its cells, then call `fit` for the training file or `follow` for any other.
    """

    def __init__(self) -> None:
        self._counts = Counter[str]()  # of the chosen rows, and 0 for a day that only others have
        self._zones = Counter[int]()
        self._times: set[int] = set()  # enough to tell whether they vary
        self._numbers: dict[str, float] = {"": np.nan}
        self._where = self._order = ""

    def add(self, cells: Cells, chosen: np.ndarray) -> None:
        days, codes, seconds, zones = _take_apart(cells.text)
        self._where = f"{cells.path}, column {cells.name!r}"
        bad = np.array(
            [bool(day) and day not in self._counts and not readings(day) for day in days]
        )
        if bad.any():
            raise cells.refusal(bad[codes], "is not a date", _FIX)
        counts = np.bincount(codes[chosen], minlength=len(days))
        self._counts.update(dict(zip(days, counts.tolist(), strict=True)))
        self._zones.update(zones[chosen & ~np.isnan(zones)].astype(int).tolist())
        filled = np.array([*map(bool, days)])[codes]
        self._times.update(np.unique(seconds[chosen & filled])[:2].tolist())

    def fit(self, name: str) -> Column | None:
        """Decide how to read these dates. Returns None if the chosen rows have no date."""
        days = self._days(self._choose_order(CERTAIN))
        first_year = _first_year(year for year, _, _ in days.values())
        self._number(days, first_year)
        if not (used := [text for text in days if self._counts[text]]):
            return None
        numbers = np.array([self._numbers[text] for text in used])
        counts = np.array([self._counts[text] for text in used])
        mean = float(np.average(numbers, weights=counts))
        spread = float(np.average((numbers - mean) ** 2, weights=counts) ** 0.5)
        cycles = [cycle for cycle, least in _DAYS_FOR_CYCLE.items() if np.ptp(numbers) >= least]
        if len(self._times) > 1:
            cycles.append("day")
        zones = tuple(zone for zone, _ in self._zones.most_common())
        dates = Dates(self._order, first_year, tuple(cycles), zones)
        return Column(
            name, mean=mean, scale=max(spread, 1.0), has_gaps=bool(self._counts[""]), dates=dates
        )

    def follow(self, trained: Dates) -> None:
        """Read these dates in the training file's order of day and month, if they allow it."""
        self._number(self._days(self._choose_order(trained.order)), trained.first_year)

    def _days(self, order: str) -> dict[str, Day]:
        self._order = order
        found = ((text, readings(text)) for text in self._counts)
        return {text: day for text, by in found if (day := by.get(CERTAIN) or by.get(order))}

    def _number(self, days: dict[str, Day], first_year: int) -> None:
        self._numbers |= {text: day_number(day, first_year) for text, day in days.items()}

    def _choose_order(self, trained: str) -> str:
        """Choose the order of day, month and year that fits the most cells.

        Returns CERTAIN if no cell's meaning depends on the order.
        """
        spellings = [(text, by) for text in self._counts if (by := readings(text))]
        days = {
            order: {text: by[order] for text, by in spellings if order in by and CERTAIN not in by}
            for order in (DAY_FIRST, MONTH_FIRST, YEAR_FIRST)
        }
        if not (most := max(map(len, days.values()))):
            return CERTAIN
        first, *others = fitting = [order for order in days if len(days[order]) == most]
        if trained in fitting:
            return trained
        # Most dates such as 31/12/24 also read year first, but are then spread over decades.
        if YEAR_FIRST in others and _years(days[YEAR_FIRST]) >= _years(days[first]):
            others.remove(YEAR_FIRST)
        for other in others:
            if doubts := [
                text for text in days[first] if days[first][text] != days[other].get(text)
            ]:
                raise UsageError(
                    f"{self._where}: no cell shows whether {doubts[0]!r} has the {first} or the "
                    f"{other}.\nSave these dates like 2024-12-31."
                )
        return first

    def encode(self, cells: Cells, trained: Dates) -> np.ndarray:
        """Return each cell in days since 1970, by local time, or NaN if it is missing."""
        days, codes, seconds, zones = _take_apart(cells.text)
        if (bad := np.array([day not in self._numbers for day in days])).any():
            problem = f"does not have the {self._order}, as the other dates do"
            raise cells.refusal(bad[codes], problem, "Save all the dates like 2024-12-31.")
        numbers: np.ndarray = np.array([self._numbers[day] for day in days], float)[codes]
        if "day" not in trained.cycles:
            return numbers
        if trained.zones:
            foreign = ~np.isnan(zones) & ~np.isin(zones, trained.zones)
            seconds = seconds + 60 * np.where(foreign, trained.zones[0] - zones, 0)
        moments: np.ndarray = (numbers * _DAY_S + seconds) / _DAY_S
        return moments


def _years(days: dict[str, Day]) -> int:
    return len({year for year, _, _ in days.values()})


def _first_year(years: Iterable[int]) -> int:
    """Return the start of a span of 100 years that has these years in its middle.

    Years of two digits are taken to lie as close together as they can.
    """
    distinct = set(years)
    if full := [year for year in distinct if year >= 100]:
        return int(np.median(full)) - 50
    start = min(distinct, key=lambda first: max((year - first) % 100 for year in distinct))
    middle = start + max((year - start) % 100 for year in distinct) // 2
    return full_year(middle % 100, _USUAL_FIRST_YEAR) - 50
