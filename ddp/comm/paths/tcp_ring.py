"""Collectives for TCP, built from messages between pairs of ranks.

MPI starts a large message with a handshake (its rendezvous protocol). Over TCP, the receiver's
reply can queue behind the receiver's own data, and the link then carries one direction at a time.
So an allreduce sends blocks, and each rank announces its own before it answers another's.

All else goes in segments that are small enough to need no handshake, as do small blocks. Each
segment costs its receiver a copy.
"""

import functools
import itertools
import math
from typing import Any

import numpy as np
import torch
from mpi4py import MPI

from ddp.comm.core.job_context import JobContext
from ddp.comm.core.waiting import wait_until
from ddp.comm.paths.one_thread import on_one_thread
from ddp.comm.paths.transfers import OPERATORS, MpiPath, buffer, numpy_type, segments

# A smaller block has more handshakes, and while a larger one is summed the link runs dry.
_BLOCK_BYTES = 720 << 10
# Open MPI receives a whole block with no copy. MPICH is quicker with segments at any size.
_WORTH_A_HANDSHAKE_BYTES = 384 << 10 if MPI.get_vendor()[0] == "Open MPI" else math.inf
_WORTH_HALVING_BYTES = 32 << 10


def mpi_path_for(job: JobContext, comm: MPI.Intracomm) -> MpiPath:
    """Return the ring if the job's hosts talk over TCP, and otherwise MPI's own collectives."""
    return RingPath(comm) if job.spans_tcp else MpiPath(comm)


class RingPath(MpiPath):
    """Passes large tensors round a ring of the ranks. Small ones take fewer rounds."""

    segment_bytes = 60 << 10  # under Open MPI's limit of 64 KiB, header included

    def __init__(self, comm: MPI.Intracomm) -> None:
        super().__init__(comm)
        self._right, self._left = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        # It is kept, since new memory would cost a page fault for every 4 KiB.
        self._scratch = np.empty((2, _BLOCK_BYTES), np.uint8)

    def _is_small(self, tensor: torch.Tensor) -> bool:
        return tensor.nbytes <= max(self.segment_bytes, self.segment_bytes * self.size // 2)

    def _reduce(self, tensor: torch.Tensor, op: str) -> None:
        if self._is_small(tensor):
            return self._reduce_small(tensor, op)
        if not tensor.is_cpu:  # TCP would take it through the host's memory anyway
            self._reduce(on_host := tensor.cpu(), op)
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(on_host)
            return
        values = _as_array(tensor)
        with np.errstate(all="ignore"):
            if self.size == 2:
                return self._swap_and_add(_split(values, _BLOCK_BYTES), op)
            for piece in _split(values, self.size * _BLOCK_BYTES):
                self._ring(piece, op)

    def _swap_and_add(self, blocks: list[Any], op: str) -> None:
        """Allreduce between two ranks. It sends as much as the ring does, in half as many turns."""
        scratch = self._scratch.view(blocks[0].dtype)
        pairs = [(mine, scratch[index % 2, : len(mine)]) for index, mine in enumerate(blocks)]
        transfers = (self._pass_on(*pair) for pair in pairs)
        requests = next(transfers)
        for mine, theirs in pairs:
            following = next(transfers, [])  # it travels while this block is summed
            _wait_for(requests)
            requests = following
            # Both ranks keep one order, which decides between two NaNs, or between 0 and -0.
            first, second = (mine, theirs) if self.rank == 0 else (theirs, mine)
            OPERATORS[op].numpy(first, second, out=mine)
            if op == "mean":
                np.multiply(mine, 0.5, out=mine)  # as exact as a division, and quicker

    def _ring(self, piece: Any, op: str) -> None:
        """Allreduce as a reduce-scatter round the ring, followed by an allgather."""
        each = -(-len(piece) // self.size)
        blocks = [piece[rank * each : (rank + 1) * each] for rank in range(self.size)]
        for turn in range(self.size - 1):
            total = blocks[self._left - turn]
            theirs = self._scratch.view(piece.dtype)[0, : len(total)]
            _wait_for(self._pass_on(blocks[self.rank - turn], theirs))
            OPERATORS[op].numpy(total, theirs, out=total)
        # Each rank now has the total of its right neighbour's block, which is still in the cache.
        if op == "mean":
            total /= self.size
        for turn in range(self.size - 1):
            _wait_for(self._pass_on(blocks[self._right - turn], blocks[self.rank - turn]))

    def _pass_on(self, outgoing: Any, incoming: Any) -> list[MPI.Request]:
        """Start to send one array to the right, and then to fill another from the left."""
        sends = [self.comm.Isend(each, self._right) for each in self._messages(outgoing)]
        return sends + [self.comm.Irecv(each, self._left, 0) for each in self._messages(incoming)]

    def _messages(self, block: Any) -> list[Any]:
        is_whole = block.nbytes >= _WORTH_A_HANDSHAKE_BYTES
        return segments(MPI.buffer(block), _BLOCK_BYTES if is_whole else self.segment_bytes)

    def _reduce_small(self, tensor: torch.Tensor, op: str) -> None:
        """Allreduce between pairs of ranks, unless the order does not matter.

        MPI's order depends on which ranks share a host, and a restart may change that.
        """
        rounds = op in ("sum", "mean", "prod") and (
            tensor.is_floating_point() or tensor.is_complex()
        )
        if self.size <= 2 or not (rounds and tensor.is_cpu and tensor.nbytes):
            return super()._reduce(tensor, op)
        values = _as_array(tensor)
        combine = OPERATORS[op].numpy
        paired = 1 << (self.size.bit_length() - 1)
        # Each rank beyond the largest power of two leaves its values to one below that.
        other = self.rank ^ paired
        with np.errstate(all="ignore"):
            if self.rank >= paired:
                self.comm.Send(values, other)
                self.comm.Recv(values, other, 0)
            else:
                if other < self.size:
                    self.comm.Recv(theirs := np.empty_like(values), other, 0)
                    combine(values, theirs, out=values)
                self._reduce_in_pairs(values, combine, paired // 2)
                if other < self.size:
                    self.comm.Send(values, other)
            if op == "mean":
                values /= self.size

    def _reduce_in_pairs(self, values: Any, combine: np.ufunc, distance: int) -> None:
        """Combine with the rank at that distance, then with that at half of it, and so on.

        While there are many values, each rank of a pair goes on with only half of them.
        """
        if not distance:
            return
        peer = self.rank ^ distance
        mine = theirs = values
        if distance > 1 and values.nbytes > _WORTH_HALVING_BYTES:
            halves = values[: len(values) // 2], values[len(values) // 2 :]
            mine, theirs = halves if self.rank < peer else reversed(halves)
        self.comm.Sendrecv(theirs, peer, 0, received := np.empty_like(mine), peer, 0)
        combine(mine, received, out=mine)
        self._reduce_in_pairs(mine, combine, distance // 2)
        if mine is not theirs:
            self.comm.Sendrecv(mine, peer, 0, theirs, peer, 0)

    def allgather(self, flat: torch.Tensor, bounds: list[int]) -> None:
        if self._is_small(flat):
            return super().allgather(flat, bounds)
        blocks = [flat[low:high] for low, high in itertools.pairwise(bounds)]
        right, left = self._right, self._left
        for turn in range(self.size - 1):
            self.swap({right: blocks[self.rank - turn]}, {left: blocks[left - turn]})

    @on_one_thread
    def alltoall(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> None:
        if self._is_small(outgoing):
            return super().alltoall(outgoing, incoming)
        incoming[self.rank] = outgoing[self.rank]
        for turn in range(1, self.size):
            to, source = (self.rank + turn) % self.size, (self.rank - turn) % self.size
            self.swap({to: outgoing[to]}, {source: incoming[source]})


def _as_array(tensor: torch.Tensor) -> Any:
    """View its memory as a flat array, whose sums start quicker and are hidden from autograd."""
    memory: Any = buffer(tensor)
    return np.frombuffer(memory, numpy_type(tensor.dtype))


def _split(values: Any, each_bytes: int) -> list[Any]:
    each = each_bytes // values.itemsize
    return [values[start : start + each] for start in range(0, len(values), each)]


def _wait_for(requests: list[MPI.Request]) -> None:
    """Wait, and offer the core to backward meanwhile. MPI's own wait would keep it."""
    wait_until(functools.partial(MPI.Request.Testall, requests))
