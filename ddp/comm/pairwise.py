"""Moves contiguous tensors between pairs of ranks, and builds the collectives for TCP from that.

MPI starts a large message with a request that the receiver must grant. Over TCP, the grant can
queue behind the receiver's own data, and the link then carries one direction at a time. So we
send segments that are small enough to need no grant.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from mpi4py import MPI

from ddp.comm import gpus
from ddp.session import current_session

_TCP_SEGMENT_BYTES = 60 << 10  # under Open MPI's limit of 64 KiB, header included
_SEGMENT_BYTES = 1 << 30  # before MPI 4 a count must fit in 31 bits
_BLOCK_BYTES = 512 << 10  # summed while the socket still sends the one before


def buffer(tensor: torch.Tensor) -> MPI.buffer:
    if tensor.is_cuda:  # MPI knows nothing of streams
        gpus.settle(tensor)
    return MPI.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes)


def send(comm: MPI.Intracomm, tensor: torch.Tensor, peer: int, tag: int = 0) -> list[MPI.Request]:
    return [comm.Isend(segment, peer, tag) for segment in _segments(tensor)]


def receive(
    comm: MPI.Intracomm, tensor: torch.Tensor, peer: int, tag: int = 0
) -> list[MPI.Request]:
    return [comm.Irecv(segment, peer, tag) for segment in _segments(tensor)]


def _segments(tensor: torch.Tensor) -> list[Any]:
    memory = buffer(tensor)
    each = _TCP_SEGMENT_BYTES if current_session().spans_tcp else _SEGMENT_BYTES
    return [(memory[start : start + each], MPI.BYTE) for start in range(0, len(memory), each)]


def swap(
    comm: MPI.Intracomm, outgoing: Mapping[int, torch.Tensor], incoming: Mapping[int, torch.Tensor]
) -> None:
    """Send and receive a tensor for each of some peers, among which this rank may be."""
    # Where segments do need grants, sending first gets ours granted before the peer's data flows.
    requests = [r for peer, tensor in outgoing.items() for r in send(comm, tensor, peer)]
    requests += [r for peer, tensor in incoming.items() for r in receive(comm, tensor, peer)]
    MPI.Request.Waitall(requests)


def beats_mpi(comm: MPI.Intracomm, tensor: torch.Tensor) -> bool:
    """For a collective on that tensor. All ranks come to the same answer."""
    size = tensor.nbytes
    large = size > _TCP_SEGMENT_BYTES and size > _TCP_SEGMENT_BYTES * comm.size // 2
    return large and current_session().spans_tcp


def allreduce(comm: MPI.Intracomm, tensor: torch.Tensor, fold: Callable[..., object]) -> None:
    """Round a ring."""
    size, rank = comm.size, comm.rank
    right, left = (rank + 1) % size, (rank - 1) % size
    # Through .data, because autograd is no more to notice this write than one of MPI's.
    with torch.inference_mode(tensor.is_inference()):
        for piece in tensor.data.view(-1).split(size * _BLOCK_BYTES // tensor.itemsize):
            blocks = piece.tensor_split(size)
            scratch = torch.empty_like(blocks[0])
            for turn in range(size - 1):
                total = blocks[left - turn]
                swap(comm, {right: blocks[rank - turn]}, {left: (part := scratch[: len(total)])})
                fold(total, part, out=total)
            allgather(comm, [*blocks[1:], blocks[0]])


def allgather(comm: MPI.Intracomm, blocks: Sequence[torch.Tensor]) -> None:
    """Round a ring. Rank r has `blocks[r]`."""
    rank, right, left = comm.rank, (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    for turn in range(comm.size - 1):
        swap(comm, {right: blocks[rank - turn]}, {left: blocks[left - turn]})


def alltoall(comm: MPI.Intracomm, outgoing: torch.Tensor, incoming: torch.Tensor) -> None:
    incoming[comm.rank] = outgoing[comm.rank]
    for turn in range(1, comm.size):
        to, source = (comm.rank + turn) % comm.size, (comm.rank - turn) % comm.size
        swap(comm, {to: outgoing[to]}, {source: incoming[source]})
