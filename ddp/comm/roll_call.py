"""What ranks must agree on before a collective, and the message when they do not."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ddp_watchdog.errors import MismatchError
from ddp_watchdog.evidence import Call
from ddp_watchdog.phrases import describe_disagreement
from ddp_watchdog.verdict import odd_ones_out


class Signature(NamedTuple):
    op: str
    label: str
    arguments: str
    step: int | None
    size: int

    def __str__(self) -> str:
        label = f'"{" ".join(self.label.split())}"' if self.label else ""
        step = "" if self.step is None else f"at step {self.step}"
        return " ".join(filter(None, [self.op, label, self.arguments, step]))


def describe_mismatch(signatures: Sequence[Signature], comm: str, seq: int) -> MismatchError:
    steps = Counter(signature.step for signature in signatures if signature.step is not None)
    usual_step = max(steps, key=steps.__getitem__, default=None)
    compared = [s._replace(step=usual_step) if s.step is None else s for s in signatures]
    usual = Counter(compared).most_common(1)[0][0]
    if len({signature._replace(step=None) for signature in signatures}) == 1:
        advice = "Iterate a ddp.DataLoader on every rank alike, and skip no batch on some only."
    elif len({signature.op for signature in signatures}) > 1:
        advice = "Make every rank call the same collectives. Look for one under `if rank == 0`."
    else:
        advice = "Give every rank the same calls in the same order, with the same arguments."
    return MismatchError(
        f"{describe_disagreement(dict(enumerate(map(str, signatures))), 'called')}.\n"
        f"That was call #{seq} on communicator {comm}. No data was exchanged.\n{advice}",
        odd_ones_out(dict(enumerate(compared))),
        Call(usual.op, seq, usual.label, usual.step, comm, usual.size),
    )
