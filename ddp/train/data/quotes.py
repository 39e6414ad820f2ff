"""Tells the quotes that enclose a cell from those that merely stand at its start."""

import functools
import itertools
import mmap
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from pyarrow import compute

from ddp.train.data.cells import matches
from ddp.train.data.spellings import MISSING

_LINE_END = re.compile(rb"\r\n?|\n|\Z")
_MANY_LINES = 5
_MANY_LINES_OF_ONE_CELL = 20
_FEW_LONG_CELLS = 2


class UnclosedQuoteError(Exception):
    """A cell begins with a quote, and does not end with one."""

    def __init__(self, offset: int) -> None:
        self.offset = offset


def end_of_line(text: mmap.mmap, offset: int) -> int:
    return next(_LINE_END.finditer(text, min(offset, len(text)))).end()


def end_of_rows(text: mmap.mmap, start: int, end: int, separator: str) -> tuple[int, bool]:
    """Find the first end of a row at or after `end`, which is the end of a line.

    Also returns whether any cell from `start` up to there has line breaks.
    """
    harmless, enclosed = _patterns(separator.encode())
    has_breaks = False
    while (start := text.find(b'"', start, end)) >= 0:
        if not (found := harmless.match(text, start, end)):
            if not (found := enclosed.match(text, start)):
                raise UnclosedQuoteError(start)
            end = max(end, end_of_line(text, found.end()))
            has_breaks = True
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
    """Remove the quotes round cells that were split with no regard to quotes."""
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
    values = {cell.strip() for cell in cells}
    indents = any(cell[:1] == " " for cell in cells)
    return _Usual(values, set(map(_form, values)), len(values) <= len(column) / 2, indents)


def find_swallowed_rows(columns: Sequence[Any], separator: str) -> tuple[int, int] | None:
    """Find a quoted cell whose lines look like rows. Returns its row and its number of lines.

    Two stray quotes that pair up make such a cell, without breaking any rule of the format.
    """
    usual = functools.cache(lambda place: _usual(columns[place]))
    width = len(columns)
    for at, column in enumerate(columns):
        separators = np.asarray(compute.count_substring(column, separator))
        suspects = np.flatnonzero(matches(column, r"[\r\n]") & (separators >= width - 1))
        for place in suspects.tolist():
            cell = column[place].as_py().lstrip(" ")
            lines = [line.split(separator) for line in re.split(r"[\r\n]+", cell)]
            if width == 1:
                stands_out = len(suspects) <= _FEW_LONG_CELLS and not re.search(r"\n\r?\n", cell)
                are_rows = _are_lone_cells(lines, usual(0), stands_out)
            else:
                are_rows = _are_rows(lines, at, width, usual)
            if are_rows:
                return place, len(lines)
    return None


def _are_rows(lines: list[list[str]], at: int, width: int, usual: Callable[[int], _Usual]) -> bool:
    """Whether the lines of a cell in column `at` have the right cells to be rows of the table."""
    first, *middle, last = lines
    whole = [line for line in middle if len(line) == width]
    if (len(first), len(last)) != (width - at, at + 1) or len(whole) < 0.75 * len(middle):
        return False
    many = len(lines) >= _MANY_LINES
    cells = itertools.chain(enumerate(first, at), *map(enumerate, [*whole, last]))
    return sum(_suits(cell, usual(place), place == at, many) for place, cell in cells) > 0


def _suits(cell: str, known: _Usual, is_text: bool, many: bool) -> int:
    """Return 1 if the cell suggests that its line is a row, -1 if it suggests not, and else 0."""
    if cell[:1] == " " and not known.has_indents:  # as after a comma in a sentence
        return -1
    if is_text or (value := cell.strip()).lower() in MISSING:
        return 0
    is_new_word = known.repeats and any(map(str.isalpha, value)) and not many
    return 1 if value in known.values or (_form(value) in known.forms and not is_new_word) else -1


def _are_lone_cells(lines: list[list[str]], known: _Usual, stands_out: bool) -> bool:
    """Whether a cell's lines look like rows of a table that has only one column.

    With no separators to go by, they must be numbers, values of other rows, or very many.
    """
    many = stands_out and len(lines) >= _MANY_LINES_OF_ONE_CELL
    values = [line[0].strip() for line in lines if len(line) == 1]
    alike = (value for value in values if _form(value) in known.forms)
    count = sum(many or value in known.values or _form(value) == _form("0") for value in alike)
    return count >= 0.75 * len(lines)
