"""Streams a log, and picks out the few lines that are worth parsing.

Nearly all of a large log is ordinary output. So each block is searched for some fixed words, which
is quick, and only the lines near those are decoded.
"""

import re
from collections.abc import Iterator, Mapping
from typing import BinaryIO

from ddp_watchdog.model.errors import UsageError

MOST_LINE_BYTES = 2**20
_BLOCK_BYTES = MOST_LINE_BYTES  # so that a longer line always spans two blocks
_BEFORE_BYTES = 600  # a terminal may have wrapped the line, before the word that we look for
_TAIL_BYTES = 2**13
_MOST_SIZE_STATEMENTS = 64
_BREAK = re.compile(rb"[\r\n]")  # a progress bar goes on for hours with carriage returns alone
_RANK_TAG = re.compile(rb"\[rank(\d{1,6})\]:")
_SIZE_WORDS = (b"orld_size", b"ORLD_SIZE", b"orld size", b" nranks ", b"connected peer ranks is")
_SIZE = re.compile(
    rb"(?:(?<![\w-])(?<![a-z] )world size|(?<![\w-])world_size| nranks|(?P<peers>peer ranks is))"
    rb"['\"]?[ :=.]+['\"]?(?P<count>\d{1,6})\b",
    re.IGNORECASE,
)
_PROGRESS = re.compile(
    rb"(?<![a-z])(step|epoch|iter|iteration|batch|loss)s?['\"]?[ :=#\[]+\d|\d%\|", re.IGNORECASE
)
_PART_OF_AN_ERROR = re.compile(rb"Error|Exception|srun|slurm|\*\*\*|(^|\]:)    \D|File \"")


class Scan:
    """One pass over one log. Its attributes are whole once `runs` has been used up."""

    def __init__(self, name: str, reach: Mapping[bytes, int]) -> None:
        """`reach` has the words to look for, each with the number of bytes to keep after it."""
        self._name = name
        self._reach = reach
        self._still_wanted = 0  # bytes at the start of the next block
        self._line = 1  # the number of the next block's first line
        self.tagged_ranks: set[int] = set()
        self.stated_size = 0
        self.last_progress = 0  # the last line that tells of a step or the like

    def runs(self, start: bytes, stream: BinaryIO) -> Iterator[tuple[int, str]]:
        """Yield the wanted parts of the log, each with the number of its first line."""
        rest = start
        while more := stream.read(_BLOCK_BYTES - len(rest) or 1):
            block = rest + more
            end = _after_last_break(block, 0, len(block))
            block, rest = block[:end], block[end:]
            if len(rest) > MOST_LINE_BYTES:
                raise UsageError(
                    f"Line {self._line} of {self._name} is longer than {MOST_LINE_BYTES >> 20} "
                    "MiB.\nCut the long lines: cut -c -10000 FILE | ddp report --logs -"
                )
            yield from self._scan(block)
        yield from self._scan(rest)

    def _scan(self, block: bytes) -> Iterator[tuple[int, str]]:
        self.tagged_ranks.update(map(int, set(_RANK_TAG.findall(block))))
        self._note_size(block)
        line, counted = self._line, 0
        for start, end in self._wanted(block):
            line += block.count(b"\n", counted, start)
            counted = start
            yield line, block[start:end].decode(errors="replace")
        self._line = line + block.count(b"\n", counted)
        self._note_progress(block)

    def _wanted(self, block: bytes) -> list[list[int]]:
        """List the spans to keep, in whole lines."""
        # The end is always kept, since the next block may begin with one of the words.
        spans = [(0, self._still_wanted), (len(block) - _BEFORE_BYTES, len(block))]
        for word, reach in self._reach.items():
            found = block.find(word)
            while found >= 0:
                spans.append((found - _BEFORE_BYTES, found + 2 * reach))
                found = block.find(word, found + reach)
        self._still_wanted = max(end for _, end in spans) - len(block)
        merged: list[list[int]] = []
        for start, end in sorted(spans):
            kept_until = merged[-1][1] if merged else 0
            if end <= kept_until:
                continue
            start = _after_last_break(block, kept_until, max(start, 0))
            end = found_end.end() if (found_end := _BREAK.search(block, end)) else len(block)
            if merged and start == kept_until:
                merged[-1][1] = end
            else:
                merged.append([start, end])
        return merged

    def _note_size(self, block: bytes) -> None:
        """Keep the largest size that the log states, since a smaller one may be a subgroup's."""
        for word in _SIZE_WORDS:
            found = -1
            for _ in range(_MOST_SIZE_STATEMENTS):
                if (found := block.find(word, found + 1)) < 0:
                    break
                if stated := _SIZE.search(block, max(found - 1, 0), found + 80):
                    size = int(stated["count"]) + bool(stated["peers"])
                    self.stated_size = max(self.stated_size, size)

    def _note_progress(self, block: bytes) -> None:
        for back, text in enumerate(reversed(block[-_TAIL_BYTES:].split(b"\n"))):
            if _PROGRESS.search(text) and not _PART_OF_AN_ERROR.search(text):
                self.last_progress = self._line - back
                return


def _after_last_break(block: bytes, start: int, end: int) -> int:
    start = block.rfind(b"\n", start, end) + 1 or start
    return block.rfind(b"\r", start, end) + 1 or start
