"""Decides from the training rows how each column becomes inputs."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

import numpy as np

from ddp.train.common.reading import Column
from ddp.train.data import identifiers
from ddp.train.data.cells import Cells
from ddp.train.data.dates import DateColumn, are_dates
from ddp.train.data.profiles import Profile, SpellingCounter
from ddp.train.data.records import field_of
from ddp.train.data.spellings import REPEATED, merge
from ddp.train.data.table_files import Table, listed
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.report.phrases import first_few

_SURELY_CATEGORIES = 20
_COMMONEST = 100
_MOST_CATEGORIES = 5000
_EARLIEST_DATE_AS_NUMBER = 19000101
_MOST_NAMED = 40
_AN_ID = "an ID"
_TEXT = "text that seldom repeats"
_EMPTY = "empty"
_CYCLES = {"week": "weekday", "year": "season", "day": "time of day"}

# A column and a remark for the header; or None, and the reason why it is left out.
Fitted = tuple[Column | None, str]


class Accumulator(Protocol):
    """Learns about a column from its batches."""

    def add(self, cells: Cells, chosen: np.ndarray) -> None: ...


def scan(
    table: Table, accumulators: Mapping[str, Accumulator], chosen: np.ndarray | None = None
) -> None:
    """Read the table once, and give each named column's cells to its accumulator."""
    if not accumulators:
        return
    for batch in table.batches():
        rows = np.ones(len(batch.block.rows), bool) if chosen is None else chosen[batch.span]
        for name, accumulator in accumulators.items():
            accumulator.add(batch.cells(name), rows)


def fit_columns(
    table: Table, names: Sequence[str], training: np.ndarray, keep: Collection[str], blocks: int
) -> tuple[tuple[Column, ...], dict[str, DateColumn], dict[str, str]]:
    """Decide from the `training` rows how to read each named column, or to leave it out.

    Returns the columns, the dates found in this table, and lines for the header. `blocks` is the
    result of `identifiers.count_blocks`.
    """
    profiles = {name: Profile() for name in names}
    scan(table, profiles, training)
    looks = {name: look for name in names if (look := _closer_look(name, profiles[name]))}
    scan(table, looks, training)
    columns: list[Column] = []
    listings: dict[str, list[str]] = {"numbers": [], "categories": [], "dates": [], "left out": []}
    could_keep = []
    if len(names) <= 1:
        blocks = 0  # a table's only column is there to be learnt from, even if it counts the rows
    for name, profile in profiles.items():
        look = looks.get(name)
        if isinstance(look, DateColumn):
            column, remark = _fit_dates(look.fit(name))
        elif name not in keep and identifiers.numbers_the_rows(
            name, profile, table.decimal_mark, blocks
        ):
            column = None
            remark = _AN_ID
        else:
            column, remark = _fit(name, profile, look, name in keep)
        if column:
            columns.append(column)
        if remark in (_AN_ID, _TEXT):
            could_keep.append(name)
        heading = field_of(column) if column else "left out"
        listings[heading].append(f"{name} ({remark})" if remark else name)
    keeping = f"--keep {shlex.quote(could_keep[0])}" if could_keep else ""
    if not columns:
        left_out = f": {listed(listings['left out'])}" if names else ""
        or_keep = f", or pass {keeping}" if keeping else ""
        raise UsageError(
            f"{table.path} has no column to learn from{left_out}.\n"
            f"Give it numbers, categories or dates{or_keep}. "
            "For text, use --text COLUMN --model hf:NAME."
        )
    notes = {heading: first_few(texts, _MOST_NAMED) for heading, texts in listings.items() if texts}
    if keeping:
        notes["left out"] += f"; to learn from one, pass {keeping}"
    dates = {name: look for name, look in looks.items() if isinstance(look, DateColumn)}
    return tuple(columns), dates, notes


def _closer_look(name: str, profile: Profile) -> DateColumn | SpellingCounter | None:
    """Return an accumulator for a second pass over the column, if its profile is not enough."""
    may_be_dates = profile.words or profile.lowest >= _EARLIEST_DATE_AS_NUMBER
    if may_be_dates and not identifiers.is_named_as_id(name) and are_dates(profile.first):
        return DateColumn()
    needs_counts = identifiers.may_be_named_as_id(name) or not profile.are_numbers
    return SpellingCounter() if needs_counts and profile.counts is None else None


def _fit(name: str, profile: Profile, counter: SpellingCounter | None, keep: bool) -> Fitted:
    if profile.are_numbers and not identifiers.may_be_named_as_id(name):
        return _fit_numbers(name, profile)
    counts = merge(counter.counts if counter else profile.counts or {})
    different = len(counts) - ("" in counts) + (counter.forgotten if counter else 0)
    filled = profile.rows - counts[""]
    is_id = identifiers.is_id_by_name(name, profile, different, filled)
    if is_id and not keep:
        return None, _AN_ID
    # The numbers of shops or products have no order, any more than their names would.
    are_codes = identifiers.is_named_as_id(name) and profile.whole and not is_id
    if profile.are_numbers and not are_codes:
        return _fit_numbers(name, profile)
    if not (profile.numbers or profile.words) and len(counts) < 2:
        return None, _EMPTY
    if different > max(_SURELY_CATEGORIES, filled / 2) and not keep:
        return None, _TEXT
    least = 1 if keep else REPEATED
    commonest = enumerate(counts.most_common(_MOST_CATEGORIES))
    kept = tuple(text for place, (text, rows) in commonest if place < _COMMONEST or rows >= least)
    remark = f"{len(kept):,}"
    if len(kept) < len(counts):
        share = sum(counts[text] for text in kept) / profile.rows
        remark += f", in {share:.0%} of the rows"
    return Column(name, categories=kept), remark


def _fit_numbers(name: str, profile: Profile) -> Fitted:
    gaps = profile.rows - profile.numbers
    spread = profile.spread if profile.numbers else 0.0  # with none, a cell will be refused
    scale = spread if spread > 1e-12 * abs(profile.mean) else 1.0
    column = Column(name, mean=profile.mean, scale=scale, has_gaps=bool(gaps))
    return column, f"{gaps:,} missing" if gaps else ""


def _fit_dates(column: Column | None) -> Fitted:
    if not (column and column.dates):
        return None, _EMPTY
    learnt = ", ".join(["trend", *(_CYCLES[cycle] for cycle in column.dates.cycles)])
    return column, "; ".join(filter(None, [column.dates.order, learnt]))
