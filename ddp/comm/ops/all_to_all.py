"""Checked collectives in which each pair of ranks exchanges a tensor of its own."""

import zlib
from array import array
from collections.abc import Sequence
from typing import NamedTuple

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
    """Send each `outgoing` tensor to its peer, and fill each `incoming` one from its peer.

    This is alltoall, of which gather and scatter are special cases. `op` names it in reports.
    """
    sent = {peer: for_path(group, tensor, op) for peer, tensor in outgoing.items()}
    wanted = {peer: for_path(group, tensor, op) for peer, tensor in incoming.items()}
    # A program may give one tensor as both input and output.
    written = {tensor.untyped_storage().data_ptr() for tensor in wanted.values()}
    for peer, tensor in sent.items():
        if tensor.untyped_storage().data_ptr() in written:
            sent[peer] = tensor.clone()
    for_library = [t for t in (*sent.values(), *wanted.values()) if choice.wants_library(group, t)]
    device = for_library[0].device if for_library else torch.device("cpu")
    with group.call(op, label, arguments, wants_library=bool(for_library)) as library_wanted:
        _require_matching_transfers(group, op, sent, wanted)
        with choice.path_for_call(group, library_wanted, device) as path:
            sent = {peer: path.take(tensor) for peer, tensor in sent.items()}
            wanted = {peer: path.take(tensor) for peer, tensor in wanted.items()}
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
    """Split `rows` between the ranks, and fill `output` with the rows that they send.

    `received` and `sent` give the number of rows for each peer. By default they are equal.
    """
    outgoing = rows.detach().split(row_counts(group, rows, sent))
    incoming = output.detach().split(row_counts(group, output, received))
    deliver(group, "alltoall", label, dict(enumerate(outgoing)), dict(enumerate(incoming)))


def row_counts(group: Group, rows: torch.Tensor, given: Sequence[int]) -> list[int]:
    """Return how many of the rows belong to each peer: as `given`, or else equally many."""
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
    describe_reduction(op, output.dtype, output.numel())  # raises if it cannot be done
    rows = output.new_empty(group.size, *output.shape)
    outgoing, incoming = dict(enumerate(parts)), dict(enumerate(rows))
    deliver(group, "reduce_scatter", label, outgoing, incoming, arguments=f"({op})")
    output.detach().copy_(transfers.fold_rows(rows, op))


class _Transfer(NamedTuple):
    """What one rank has for another, and what that one expects. Ranks are those of the world."""

    sender: int
    receiver: int
    offered: str
    expected: str


def _require_matching_transfers(group: Group, op: str, sent: ByPeer, wanted: ByPeer) -> None:
    """Raise on every rank, unless each is sent just what it expects. Call it inside a call."""
    peers = range(group.size)
    offers = [contents(sent[peer]) if peer in sent else "nothing" for peer in peers]
    needs = [contents(wanted[peer]) if peer in wanted else "nothing" for peer in peers]
    # The sender adds each transfer's digest and the receiver subtracts it, so a match leaves zero.
    residue = 0
    for peer in peers:
        residue += zlib.crc32(f"{group.rank} {peer} {offers[peer]}".encode())
        residue -= zlib.crc32(f"{peer} {group.rank} {needs[peer]}".encode())
    total = array("q", [residue])
    group.mpi.Allreduce(MPI.IN_PLACE, [total, MPI.INT64_T])
    if total[0]:
        raise _mismatch(group, op, offers, needs)


def _mismatch(group: Group, op: str, offers: list[str], needs: list[str]) -> MismatchError:
    all_offers, all_needs = zip(*group.allgather_json([offers, needs]), strict=True)
    faults = [
        _Transfer(sender, receiver, all_offers[source][target], all_needs[target][source])
        for source, sender in enumerate(group.members)
        for target, receiver in enumerate(group.members)
        if all_offers[source][target] != all_needs[target][source]
    ]
    # Blame the ranks that take part in every fault, or else all that take part in any.
    ends = [{fault.sender, fault.receiver} for fault in faults]
    culprits = sorted(set.intersection(*ends) or set.union(*ends))
    first = faults[0]
    return MismatchError(
        f"in {op}, rank {first.sender} had {first.offered} for rank {first.receiver}, "
        f"which expected {first.expected}.\n"
        f"That was on communicator {group.name}. No data was exchanged.\n"
        "Give both ends of each transfer the same dtype and size.",
        culprits,
    )
