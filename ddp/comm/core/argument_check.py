"""The argument check: what ranks must agree on in a collective, and the error if they do not.

Each rank encodes its call as a header of a few integers, and the ranks take the maximum of each.
A field x is sent as x and as -x, so that this gives both its largest and its smallest value.
The ranks agree where those two are equal.
"""

import functools
import hashlib
from array import array
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ddp_watchdog.journal.writer import describe
from ddp_watchdog.model.errors import MismatchError
from ddp_watchdog.model.evidence import Call, Kind
from ddp_watchdog.model.frames import Site
from ddp_watchdog.model.verdict import odd_ones_out
from ddp_watchdog.report.phrases import capitalised, describe_disagreement, name_ranks

BATCH_NORM_LABEL = "batch norm statistics"

# The words of a header. ops/c/shared_exchange.c has the same.
HEADER_WORDS = 7
DIGEST, MINUS_DIGEST, STEP, MINUS_STEP, LINES, MINUS_LINES, WANTS_LIBRARY = range(HEADER_WORDS)
# Sent as both x and -x, it agrees with any value. A rank outside a loader's loop has no step.
_UNKNOWN = -(2**62)


class Signature(NamedTuple):
    """What all ranks must agree on in one collective."""

    op: str
    label: str
    arguments: str
    step: int | None
    size: int

    def __str__(self) -> str:
        label = f'"{" ".join(self.label.split())}"' if self.label else ""
        step = "" if self.step is None else f"at step {self.step}"
        return " ".join(filter(None, [self.op, label, self.arguments, step]))


@functools.lru_cache(maxsize=1024)
def encode_call(
    op: str, label: str, arguments: str, step: int | None, size: int
) -> "tuple[array[int], bytes]":
    """Return the call's header, and its description for the journal.

    The header is cached. The caller fills in the lines and WANTS_LIBRARY on a copy.
    """
    text = f"{op}\0{label}\0{arguments}\0{size}"
    hashed = hashlib.blake2b(text.encode(errors="replace"), digest_size=7)
    digest = int.from_bytes(hashed.digest(), "little")
    header = array("q", [_UNKNOWN] * HEADER_WORDS)
    header[DIGEST], header[MINUS_DIGEST] = digest, -digest
    if step is not None:
        header[STEP], header[MINUS_STEP] = step, -step
    return header, describe(Kind.CHECKED, op, size, label=label, step=step)


def line_numbers(site: Site) -> int:
    """Pack the site's first and last line numbers into one. 0 means that it is not compared."""
    if not site:
        return 0
    _, inner_line = site[0]
    _, outer_line = site[-1]
    return inner_line << 24 | outer_line


def calls_differ(maxima: "array[int]") -> bool:
    return maxima[DIGEST] > -maxima[MINUS_DIGEST] or maxima[STEP] > -maxima[MINUS_STEP]


def lines_differ(maxima: "array[int]") -> bool:
    return maxima[LINES] > -maxima[MINUS_LINES]


def describe_mismatch(by_rank: Mapping[int, Signature], comm: str, seq: int) -> MismatchError:
    """Return the error for call number `seq`, which blames the ranks that are in a minority."""
    signatures = list(by_rank.values())
    steps = Counter(signature.step for signature in signatures if signature.step is not None)
    usual_step = max(steps, key=steps.__getitem__, default=None)
    # A rank with no step agrees with any, so it must not look odd for that.
    compared = [s._replace(step=usual_step) if s.step is None else s for s in signatures]
    [(usual, _)] = Counter(compared).most_common(1)
    return MismatchError(
        f"{describe_disagreement({r: str(s) for r, s in by_rank.items()}, 'called')}.\n"
        f"That was call #{seq} on communicator {comm}. No data was exchanged."
        f"{_steps_apart(by_rank)}\n{_advice(signatures)}",
        odd_ones_out(dict(zip(by_rank, compared, strict=True))),
        Call(usual.op, seq, label=usual.label, step=usual.step, comm=comm, bytes=usual.size),
    )


def _steps_apart(by_rank: Mapping[int, Signature]) -> str:
    steps = {rank: each.step for rank, each in by_rank.items() if each.step is not None}
    first = min(steps.values(), default=0)
    ahead = [rank for rank, step in steps.items() if step > first]
    return f" {capitalised(name_ranks(ahead))} left step {first} without it." if ahead else ""


def _advice(signatures: list[Signature]) -> str:
    if len({signature.step for signature in signatures} - {None}) > 1:
        return (
            "Skip a batch on all ranks or on none: decide with `comm.any(flag)`. A rank with no "
            "loss can call model.sync_gradients() in place of backward."
        )
    if any(signature.label == BATCH_NORM_LABEL for signature in signatures):
        return "Every rank must run the same SyncBatchNorm layers, forward and backward."
    if len({(signature.op, signature.label) for signature in signatures}) > 1:
        return "Make every rank call the same collectives, in the same order."
    return "If these are one call, give it the same arguments on every rank."
