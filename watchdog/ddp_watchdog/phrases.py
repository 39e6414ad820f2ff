"""Small pieces of wording that messages and reports share."""

import itertools
from collections.abc import Iterable

from ddp_watchdog.evidence import Call

_MOST_LISTED = 6


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 2', 'ranks 0, 1 and 3', or for many, 'ranks 0-1,3-511'."""
    ordered = sorted(ranks)
    if len(ordered) == 1:
        return f"rank {ordered[0]}"
    if len(ordered) <= _MOST_LISTED:
        return f"ranks {', '.join(map(str, ordered[:-1]))} and {ordered[-1]}"
    runs = itertools.groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0])
    spans = ([rank for _, rank in run] for _, run in runs)
    return "ranks " + ",".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]) for s in spans)


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:,.1f} GiB"


def call_text(call: Call) -> str:
    details = [
        f'"{call.label}"' if call.label else "",
        "" if call.step is None else f"step {call.step}",
        size_text(call.bytes) if call.bytes else "",
        f"communicator {call.comm}",
    ]
    return f"{call.op} #{call.seq} ({', '.join(filter(None, details))})"
