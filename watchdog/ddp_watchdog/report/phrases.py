"""Small pieces of wording that messages and reports share."""

import itertools
from collections.abc import Iterable, Mapping

from msgspec import UNSET

from ddp_watchdog.report.record import CallRecord

_MOST_LISTED = 6
_MOST_SIDES = 4


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 2', 'ranks 0, 1 and 3', or for many, 'ranks 0-1,3-511'."""
    ordered = sorted(ranks)
    if len(ordered) == 1:
        return f"rank {ordered[0]}"
    if len(ordered) <= _MOST_LISTED:
        return f"ranks {listed(map(str, ordered))}"
    return f"ranks {rank_ranges(ordered)}"


def name_hosts(hosts: Iterable[str]) -> str:
    names = list(dict.fromkeys(hosts))
    if len(names) > _MOST_LISTED:
        names[_MOST_LISTED - 1 :] = [f"{len(names) - _MOST_LISTED + 1:,} others"]
    return f"hosts {listed(names)}" if len(names) > 1 else f"host {listed(names)}"


def listed(words: Iterable[str]) -> str:
    *others, last = list(words) or [""]
    return f"{', '.join(others)} and {last}" if others else last


def rank_ranges(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    runs = itertools.groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0])
    spans = [[rank for _, rank in run] for _, run in itertools.islice(runs, _MOST_LISTED + 2)]
    text = ",".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]) for s in spans)
    return text if sum(map(len, spans)) == len(ordered) else f"{text},... ({len(ordered):,} in all)"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def first_few(names: Iterable[str], most: int) -> str:
    names = list(names)
    return ", ".join([*names[:most], "..."] if len(names) > most else names)


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def duration_text(seconds: float) -> str:
    for unit, factor in (("µs", 1e6), ("ms", 1e3)):
        if seconds * factor < 999.5:
            return f"{round(seconds * factor, 2):.3g} {unit}"
    return f"{seconds:,.2f} s"


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:,.1f} GiB"


def short_call_text(call: CallRecord) -> str:
    for direction, peer in (("to", call.to), ("from", call.from_)):
        if peer is not UNSET:
            return f"{call.op} {direction} {'any rank' if peer is None else f'rank {peer}'}"
    return f"{call.op} #{call.seq}" if call.seq else call.op


def call_text(call: CallRecord) -> str:
    details = [
        f'"{call.label}"' if call.label else "",
        f"tag {call.tag}" if isinstance(call.tag, int) else "",
        "" if call.step is None else f"step {call.step}",
        size_text(call.bytes) if call.bytes else "",
        f"communicator {call.comm}" if call.comm else "",
    ]
    known = ", ".join(filter(None, details))
    return f"{short_call_text(call)} ({known})" if known else short_call_text(call)


def describe_disagreement(views: Mapping[int, str], verb: str) -> str:
    """'rank 2 had A; ranks 0 and 1 had B', from each rank's view. The rarest comes first."""
    sides: dict[str, list[int]] = {}
    for rank, view in views.items():
        sides.setdefault(view, []).append(rank)
    ordered = sorted(sides.items(), key=lambda side: len(side[1]))
    if len(ordered) > _MOST_SIDES:
        del ordered[_MOST_SIDES - 1 : -1]
    return "; ".join(f"{name_ranks(ranks)} {verb} {view}" for view, ranks in ordered)


def first_difference(there: Mapping[str, str], here: Mapping[str, str]) -> str:
    for key in itertools.chain(here, there):
        if there.get(key) != here.get(key):
            return f"{key} is {there.get(key, 'absent')} there and {here.get(key, 'absent')} here"
    return ""
