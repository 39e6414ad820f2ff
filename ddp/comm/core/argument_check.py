"""What ranks must agree on before a collective, and the message when they do not."""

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
_ANY = -(2**62)  # agrees with every number, as a rank outside a loader's loop does with a step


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
    """The header that the ranks reduce, and the call as the journal has it."""
    text = f"{op}\0{label}\0{arguments}\0{size}"
    digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=7)
    number = int.from_bytes(digest.digest(), "little")
    # The maximum of x and of -x gives the largest and the smallest x in one reduction.
    steps = (_ANY, _ANY) if step is None else (step, -step)
    header = array("q", (number, -number, *steps, _ANY, _ANY, 0))  # then its line, and a vote
    return header, describe(Kind.CHECKED, op, size, "", label, step)


def line_numbers(site: Site) -> int:
    """0 for a call whose lines are not compared."""
    return site[0][1] << 24 | site[-1][1] if site else 0


def describe_mismatch(by_rank: Mapping[int, Signature], comm: str, seq: int) -> MismatchError:
    signatures = list(by_rank.values())
    steps = Counter(signature.step for signature in signatures if signature.step is not None)
    usual_step = max(steps, key=steps.__getitem__, default=None)
    compared = [s._replace(step=usual_step) if s.step is None else s for s in signatures]
    usual = Counter(compared).most_common(1)[0][0]
    return MismatchError(
        f"{describe_disagreement({r: str(s) for r, s in by_rank.items()}, 'called')}.\n"
        f"That was call #{seq} on communicator {comm}. No data was exchanged."
        f"{_steps_apart(by_rank)}\n{_advice(signatures)}",
        odd_ones_out(dict(zip(by_rank, compared, strict=True))),
        Call(usual.op, seq, usual.label, usual.step, comm, usual.size),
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
