"""Takes the colours and the launchers' labels off a log's lines, and searches across them."""

import bisect
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ddp_watchdog.model.quote import Quote

_MOST_QUOTED = 300
# A longer line is read as if it were wrapped, which bounds the time that any pattern takes.
_PART = re.compile(r"[^\r]{1,2000}")
_ESCAPE = re.compile(r"\x1b(\[[0-9;?]{0,40}[A-Za-z]|\][^\x07\x1b\n]{0,300}(\x07|\x1b\\))|\x00")
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# torch puts this before each line. Two writers at once can damage it.
_RANK_TAG = re.compile(r"(?:\[|(?<!\w))rank(\d{1,6})\[?\]:|\[rank=(\d{1,6})\] \|\|")
_AFTER_ITS_TAG = re.compile(r"rank(\d{1,6})\[?\]:(\[[^\]]{0,120}\]){1,2}$")
_OPEN_MPI_LABEL = re.compile(r"\[\d{1,9},(\d{1,6})\]<std(?:err|out)>:")
# These are `srun -l` and MPICH's `-l`. A line such as `1: [loss]` is Horovod's own.
_NUMBER_LABEL = re.compile(r" {0,5}(?:(\d{1,6}):(?! \[[^\]]*\]?$)|\[(\d{1,6})\])(?: |$)")
# These are `torchrun --tee` and Ray, which tell the writers apart but give no global rank.
_OTHER_LABEL = re.compile(r"\[(?!rank)[A-Za-z][\w.:-]{0,60}\d\]:|\(\w{1,60} pid=\d+[^)]{0,40}\) ")

Origin = tuple[Quote, int | None, int | None]  # the first fields of a fact


class Line(NamedTuple):
    """What one writer put on one line."""

    number: int
    text: str  # without the launcher's label
    body: str  # without the rank's tag either
    rank: int | None
    label: str
    task: int | None


def plain(text: str) -> str:
    """Return text that can neither steer a terminal nor pass for several lines."""
    return _UNPRINTABLE.sub("?", text)


def shortened(text: str) -> str:
    return text if len(text) <= _MOST_QUOTED else f"{text[:_MOST_QUOTED]} ..."


def number(text: str | None) -> int | None:
    return None if text is None else int(text)


def split_lines(first: int, run: str) -> list[Line]:
    """Split a part of a log, of which `first` is the first line's number."""
    rows = [
        (index, text)
        for index, row in enumerate(_ESCAPE.sub("", run).replace("\t", " ").split("\n"), first)
        for text in map(str.rstrip, _PART.findall(row))
        if text
    ]
    labels = [_NUMBER_LABEL.match(text) for _, text in rows]
    is_numbered = 2 * sum(map(bool, labels)) > len(rows)
    numbers = [int(found[1] or found[2]) for found in labels if found]
    # A collector may number the lines in the same form. Those numbers rise, and begin above 0.
    counts_lines = len(numbers) > 1 and all(0 < a < b for a, b in itertools.pairwise(numbers))
    lines: list[Line] = []
    for (index, text), numbered in zip(rows, labels, strict=True):
        label, task = "", None
        if "]<std" in text and (found := _OPEN_MPI_LABEL.search(text)):
            label, task, text = found[1], int(found[1]), _OPEN_MPI_LABEL.sub("", text)
        elif is_numbered and numbered:
            label = "" if counts_lines else numbered[1] or numbered[2]
            task, text = number(label or None), text[numbered.end() :]
        if found := _OTHER_LABEL.match(text):
            label, text = label + found[0], text[found.end() :]
        text = text if text.isprintable() else plain(text)
        lines += _by_rank(Line(index, text, text, None, label, task))
    return lines


def _by_rank(line: Line) -> list[Line]:
    """Ranks may write onto one line, or after a progress bar. Each tag begins a part."""
    if "rank" not in line.text or not (tags := [*_RANK_TAG.finditer(line.text)]):
        return [line]
    index, text, _, _, label, task = line
    before = text[: tags[0].start()]
    parts = [Line(index, before, before, None, label, task)] if before.strip() else []
    for tag, end in zip(tags, [*(tag.start() for tag in tags[1:]), len(text)], strict=True):
        if body := text[tag.end() : end]:
            parts.append(Line(index, tag[0] + body, body, int(tag[1] or tag[2]), label, task))
    return parts


class Passage:
    """Neighbouring lines with one label, in which a message may go on from line to line."""

    def __init__(self, file: str, lines: Sequence[Line]) -> None:
        self._file = file
        self._lines = lines
        self.text = "".join(f"{line.text}\n" for line in lines)
        self.squeezed = self.text.replace(" ", "").replace("\n", "")

    def find(self, pattern: re.Pattern[str]) -> Iterator[tuple[re.Match[str], Origin]]:
        """Search the lines as they are."""
        for found in pattern.finditer(self.text):
            yield found, self._origin(self._line_ends, found)

    def find_squeezed(self, pattern: re.Pattern[str]) -> Iterator[tuple[re.Match[str], Origin]]:
        """Search the text without its spaces and line breaks, so that wrapping does no harm."""
        for found in pattern.finditer(self.squeezed):
            quote, rank, task = self._origin(self._squeezed_ends, found)
            tag = _AFTER_ITS_TAG.search(self.squeezed, max(found.start() - 260, 0), found.start())
            yield found, (quote, int(tag[1]) if tag else rank, task)

    @functools.cached_property
    def _line_ends(self) -> list[int]:
        return [*itertools.accumulate(len(line.text) + 1 for line in self._lines)]

    @functools.cached_property
    def _squeezed_ends(self) -> list[int]:
        return [*itertools.accumulate(len(line.text.replace(" ", "")) for line in self._lines)]

    def _origin(self, ends: list[int], found: re.Match[str]) -> Origin:
        first = bisect.bisect_right(ends, found.start())
        lines = self._lines[first : bisect.bisect_left(ends, found.end()) + 1]
        text = " ".join(word for line in lines for word in line.text.split())
        return Quote(self._file, lines[0].number, shortened(text)), lines[0].rank, lines[0].task


def passages(file: str, lines: Iterable[Line]) -> list[Passage]:
    """Sort lines by their labels. One that has none goes on from the line before it."""
    by_label: dict[str, list[Line]] = {}
    label = ""
    for line in lines:
        label = line.label or label
        by_label.setdefault(label, []).append(line)
    return [Passage(file, group) for group in by_label.values()]
