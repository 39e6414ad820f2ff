"""Tells the quotes that enclose a cell from those that merely stand at its start."""

import functools
import mmap
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from pyarrow import compute

from ddp.train.data.cells import matches

_LINE_END = re.compile(rb"\r\n?|\n|\Z")
_MANY_LINES, _MANY_LINES_OF_ONE_CELL = 5, 20
_FEW_LONG_CELLS = 2


class UnclosedQuoteError(Exception):
    """A cell begins with a quote, and does not end with one."""

    def __init__(self, offset: int) -> None:
        self.offset = offset


def end_of_line(text: mmap.mmap, offset: int) -> int:
    return next(_LINE_END.finditer(text, min(offset, len(text)))).end()


def end_of_rows(text: mmap.mmap, start: int, end: int, separator: str) -> tuple[int, bool]:
    """The first end of a row from the line's end `end` on, and whether a cell had line breaks."""
    harmless, enclosed = _patterns(separator.encode())
    has_breaks = False
    while (start := text.find(b'"', start, end)) >= 0:
        if not (found := harmless.match(text, start, end)):
            if not (found := enclosed.match(text, start)):
                raise UnclosedQuoteError(start)
            end, has_breaks = max(end, end_of_line(text, found.end())), True
        start = found.end()
    return end, has_breaks


@functools.cache
def _patterns(separator: bytes) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    ends = re.escape(separator) + rb"\r\n"
    within_a_cell = rb'(?<=[^%b])(?<!\A\xef\xbb\xbf)"' % ends
    closed_in_its_line = rb'"[^"\r\n]*(?:""[^"\r\n]*)*"(?!")'
    return (
        re.compile(rb'(?:(?:%b|%b)[^"]*){1,1000}' % (within_a_cell, closed_in_its_line)),
        re.compile(rb'"[^"]*(?:""[^"]*)*"(?= *(?:[%b]|\Z))' % ends),
    )


def unquoted(text: Any) -> Any:
    """For cells that were split with no regard to quotes."""
    inner = compute.replace_substring(compute.utf8_slice_codeunits(text, 1, -1), '""', '"')
    return compute.if_else(matches(text, r'^"([^"]|"")*"$'), inner, text)


class _Usual(NamedTuple):
    """What a column holds in the rows nearby."""

    values: set[str]
    forms: set[tuple[bool, ...]]
    repeats: bool
    has_indents: bool


def _form(cell: str) -> tuple[bool, ...]:
    return any(map(str.isdigit, cell)), any(map(str.isalpha, cell)), " " in cell


def _usual(column: Any) -> _Usual:
    cells = column.unique().to_pylist()
    values, indents = {cell.strip() for cell in cells}, any(cell[:1] == " " for cell in cells)
    return _Usual(values, set(map(_form, values)), len(values) <= len(column) / 2, indents)


def find_swallowed_rows(columns: Sequence[Any], separator: str) -> tuple[int, int] | None:
    """The place and line count of a quoted cell whose lines read as rows of this table.

    Two stray quotes that pair up make such a cell, by all the rules of the format.
    """
    usual = functools.cache(lambda place: _usual(columns[place]))
    for at, column in enumerate(columns):
        separators = np.asarray(compute.count_substring(column, separator))
        suspects = np.flatnonzero(matches(column, r"[\r\n]") & (separators >= len(columns) - 1))
        for place in suspects.tolist():
            row = [each[place].as_py() for each in columns]
            lines = [line.split(separator) for line in re.split(r"[\r\n]+", row[at].lstrip(" "))]
            lines[0] = row[:at] + lines[0]
            lines[-1] = lines[-1] + row[at + 1 :]
            if len(columns) == 1:
                many = len(lines) >= _MANY_LINES_OF_ONE_CELL and len(suspects) <= _FEW_LONG_CELLS
                many &= not re.search(r"\n\r?\n", row[at])  # which parts the paragraphs of a text
                rows = sum(_is_lone_cell(line, usual(0), many) for line in lines)
            elif len(lines[0]) == len(lines[-1]) == len(columns):
                many = len(lines) >= _MANY_LINES
                rows = sum(len(c) == len(columns) and _is_row(c, at, usual, many) for c in lines)
            else:
                continue
            if rows > len(lines) / 2:
                return place, len(lines)
    return None


def _is_row(cells: list[str], at: int, usual: Callable[[int], _Usual], many: bool) -> bool:
    for place, cell in enumerate(cells):
        known, value = usual(place), cell.strip()
        if cell[:1] == " " and not known.has_indents:  # as after a comma in a sentence
            return False
        if place != at and value and value not in known.values:
            is_new_word = known.repeats and any(map(str.isalpha, value))
            if _form(value) not in known.forms or (is_new_word and not many):
                return False
    return True


def _is_lone_cell(cells: list[str], known: _Usual, many: bool) -> bool:
    value = cells[0].strip()
    alike = _form(value) in known.forms and (many or not any(map(str.isalpha, value)))
    return len(cells) == 1 and bool(value) and (value in known.values or alike)
