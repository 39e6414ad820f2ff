"""Checked collectives in which each pair of ranks exchanges a tensor of its own."""

import zlib
from array import array
from collections.abc import Sequence

import torch
from mpi4py import MPI

from ddp.comm.core.group import Group
from ddp.comm.ops.allreduce import describe_reduction
from ddp.comm.paths import choice, transfers
from ddp.comm.paths.tensors import contents, for_path, write_back
from ddp.comm.paths.transfers import ByPeer
from ddp_watchdog.model.errors import MismatchError, UsageError


def deliver(
    group: Group, op: str, label: str, outgoing: ByPeer, incoming: ByPeer, arguments: str = ""
) -> None:
    """Fill `incoming`. This is alltoall, of which gather and scatter are special cases."""
    sent = {peer: for_path(group, tensor, op) for peer, tensor in outgoing.items()}
    wanted = {peer: for_path(group, tensor, op) for peer, tensor in incoming.items()}
    # A program may give one tensor as both input and output.
    places = {tensor.untyped_storage().data_ptr() for tensor in wanted.values()}
    sent = {
        p: t.clone() if t.untyped_storage().data_ptr() in places else t for p, t in sent.items()
    }
    voters = [t for t in (*sent.values(), *wanted.values()) if choice.wants_library(group, t)]
    with group.call(op, label, arguments, vote=bool(voters)) as voted:
        _require_fit(group, op, sent, wanted)
        path = choice.path_for_call(
            group, voted, voters[0].device if voters else torch.device("cpu")
        )
        sent, wanted = ({peer: path.take(t) for peer, t in side.items()} for side in (sent, wanted))
        path.swap(sent, wanted)
    for peer, tensor in incoming.items():
        write_back(tensor, wanted[peer])


def alltoall_rows(
    group: Group,
    output: torch.Tensor,
    rows: torch.Tensor,
    received: Sequence[int] = (),
    sent: Sequence[int] = (),
    label: str = "",
) -> None:
    """The counts of rows for each peer are equal unless given."""
    outgoing = rows.detach().split(row_counts(group, rows, sent))
    incoming = output.detach().split(row_counts(group, output, received))
    deliver(group, "alltoall", label, dict(enumerate(outgoing)), dict(enumerate(incoming)))


def row_counts(group: Group, rows: torch.Tensor, given: Sequence[int]) -> list[int]:
    counts = list(given) or [len(rows) // group.size] * group.size
    if len(counts) != group.size or sum(counts) != len(rows) or min(counts) < 0:
        raise UsageError(
            f"alltoall cannot split {len(rows):,} rows {f'as {counts}' if given else 'evenly'} "
            f"between {group.size} ranks.\nGive a count for each rank, such that they add up."
        )
    return counts


def reduce_scatter(
    group: Group, output: torch.Tensor, parts: Sequence[torch.Tensor], op: str, label: str
) -> None:
    """Rank r gets the reduction of all ranks' `parts[r]`."""
    describe_reduction(op, output.dtype, output.numel())
    rows = output.new_empty(group.size, *output.shape)
    outgoing, incoming = dict(enumerate(parts)), dict(enumerate(rows))
    deliver(group, "reduce_scatter", label, outgoing, incoming, f"({op})")
    output.detach().copy_(transfers.fold_rows(rows, op))


def _require_fit(group: Group, op: str, sent: ByPeer, wanted: ByPeer) -> None:
    """Raises on every rank, unless each is sent just what it expects."""
    offers, needs = (
        [contents(side[peer]) if peer in side else "nothing" for peer in range(group.size)]
        for side in (sent, wanted)
    )
    # Each pair's digest enters once from either end, so a right exchange leaves zero.
    me, residue = group.rank, 0
    for peer in range(group.size):
        residue += zlib.crc32(f"{me} {peer} {offers[peer]}".encode())
        residue -= zlib.crc32(f"{peer} {me} {needs[peer]}".encode())
    total = array("q", [residue])
    group.mpi.Allreduce(MPI.IN_PLACE, [total, MPI.INT64_T])
    if not total[0]:
        return
    plans = dict(zip(group.members, group.allgather_json([offers, needs]), strict=True))
    faults = [
        (sender, plans[sender][0][to], receiver, plans[receiver][1][source])
        for source, sender in enumerate(group.members)
        for to, receiver in enumerate(group.members)
        if plans[sender][0][to] != plans[receiver][1][source]
    ]
    ends = [{sender, receiver} for sender, _, receiver, _ in faults]
    sender, offer, receiver, need = faults[0]
    raise MismatchError(
        f"in {op}, rank {sender} had {offer} for rank {receiver}, which expected {need}.\n"
        f"That was on communicator {group.name}. No data was exchanged.\n"
        "Give both ends of each transfer the same dtype and size.",
        sorted(set.intersection(*ends) or set.union(*ends)),
    )
