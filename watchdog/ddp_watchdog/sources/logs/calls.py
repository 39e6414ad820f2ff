"""Turns PyTorch's names for a call and its tensors into the form that the journals have."""

from ddp_watchdog.model.evidence import UNKNOWN_ARGUMENTS, Call, Kind
from ddp_watchdog.model.log_evidence import op_of

_MESSAGES = ("send", "recv", "isend", "irecv", "coalesced", "batch_isend")
_SAME_INPUT = ("allreduce", "bcast", "reduce", "reduce_scatter")


def call_of(name: str, seq: int, counts: tuple[int, int] | None, unit: str) -> Call:
    """`counts` has the elements that go in and come out. Only what ranks must agree on is kept."""
    op = op_of(name)
    if op.startswith(_MESSAGES):  # these have numbers of their own, for each pair of ranks
        return Call(op, 0, comm="", kind=Kind.SHARED)
    arguments = UNKNOWN_ARGUMENTS
    if counts and "coalesced" not in name.lower() and op in (*_SAME_INPUT, "allgather"):
        arguments = f"{counts[op == 'allgather']:,} {unit}"
    return Call(op, seq, comm="", kind=Kind.COLLECTIVE if seq else Kind.SHARED, arguments=arguments)
