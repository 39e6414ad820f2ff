"""Reads Horovod's warning about tensors that only some ranks have submitted."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ddp_watchdog.model.log_evidence import StallWarning
from ddp_watchdog.sources.logs.lines import Passage, shortened

WORDS = {b"subset of ranks": 32_000}  # the warning says it twice, so one wrap cannot hide it

_WARNING = re.compile(r"waitingforremainderofranksformorethan(\d{1,9})seconds")  # squeezed
_HEADING = re.compile(r"(?:Stalled|Missing)\s+(?:ops|ranks):")
_BY_TENSOR = re.compile(r".{0,100}?\n?.{0,100}?(\S{1,500}) \[(ready|missing) ranks:([\d,\s]*)\]")
_BY_RANK = re.compile(r"\n?.{0,100}?(?<![\w:.])(\d{1,6})!?: \[([^\]]{0,4000})\]")


def read(passage: Passage) -> Iterator[StallWarning]:
    """Only the last warning counts, since the ranks in an earlier one may have caught up."""
    warnings = [*passage.find_squeezed(_WARNING)]
    if not warnings or not (headings := [*passage.find(_HEADING)]):
        return
    (warning, _), (heading, (quote, _, _)) = warnings[-1], headings[-1]
    by_tensor = "ops" in heading[0]
    ranks: dict[str, set[int]] = defaultdict(set)
    lists_ready_ranks, end = False, heading.end()
    while entry := (_BY_TENSOR if by_tensor else _BY_RANK).match(passage.text, end):
        end = entry.end()
        if by_tensor:
            lists_ready_ranks = entry[2] == "ready"
            ranks[entry[1]].update(map(int, re.findall(r"\d{1,6}", entry[3].replace("\n", ""))))
        else:
            for name in entry[2].replace("\n", "").removesuffix("...").split(","):
                ranks[name.strip()].add(int(entry[1]))
    if ranks:
        listed = " ".join(passage.text[heading.start() : end].split())
        yield StallWarning(
            replace(quote, text=shortened(listed)),
            seconds=int(warning[1]),
            tensors=tuple((name, frozenset(members)) for name, members in ranks.items()),
            lists_ready_ranks=lists_ready_ranks,
        )
