"""Collectives for TCP, built from messages between pairs of ranks.

MPI starts a large message with a handshake (its rendezvous protocol). Over TCP, the receiver's
reply can queue behind the receiver's own data, and the link then carries one direction at a time.
So we send segments that are small enough to go without a handshake.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mpi4py import MPI

from ddp.comm.core.job_context import JobContext
from ddp.comm.paths.transfers import OPERATORS, MpiPath, buffer, type_name

_BLOCK_BYTES = 512 << 10  # one block is summed while the socket still sends the one before
_WORTH_HALVING_BYTES = 32 << 10


def mpi_path_for(job: JobContext, comm: MPI.Intracomm) -> MpiPath:
    """Return the ring if the job's hosts talk over TCP, and otherwise MPI's own collectives."""
    return RingPath(comm) if job.spans_tcp else MpiPath(comm)


class RingPath(MpiPath):
    """Passes large tensors round a ring of the ranks. Small ones take fewer rounds."""

    segment_bytes = 60 << 10  # under Open MPI's limit of 64 KiB, header included

    def _is_small(self, tensor: torch.Tensor) -> bool:
        return tensor.nbytes <= max(self.segment_bytes, self.segment_bytes * self.size // 2)

    def _reduce(self, tensor: torch.Tensor, op: str) -> None:
        """Allreduce as a reduce-scatter round the ring, followed by an allgather."""
        if self._is_small(tensor):
            return self._reduce_small(tensor, op)
        size, rank = self.size, self.rank
        right, left = (rank + 1) % size, (rank - 1) % size
        # Write through .data, so that autograd does not notice. It does not notice MPI's writes.
        with torch.inference_mode(tensor.is_inference()):
            for piece in tensor.data.view(-1).split(size * _BLOCK_BYTES // tensor.itemsize):
                blocks = piece.tensor_split(size)
                scratch = torch.empty_like(blocks[0])
                for turn in range(size - 1):
                    total = blocks[left - turn]
                    part = scratch[: len(total)]
                    self.swap({right: blocks[rank - turn]}, {left: part})
                    OPERATORS[op].torch(total, part, out=total)
                # Rank r now has the total of block r + 1, which is still in the cache.
                if op == "mean":
                    total.div_(size)
                self._pass_round([*blocks[1:], blocks[0]])

    def _reduce_small(self, tensor: torch.Tensor, op: str) -> None:
        """Allreduce between pairs of ranks, unless the order does not matter.

        MPI's order depends on which ranks share a host, and a restart may change that.
        """
        rounds = op in ("sum", "mean", "prod") and (
            tensor.is_floating_point() or tensor.is_complex()
        )
        if self.size <= 2 or not (rounds and tensor.is_cpu and tensor.nbytes):
            return super()._reduce(tensor, op)
        memory: Any = buffer(tensor)
        values = np.frombuffer(memory, type_name(tensor.dtype))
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
        self._pass_round([flat[low:high] for low, high in itertools.pairwise(bounds)])

    def _pass_round(self, blocks: Sequence[torch.Tensor]) -> None:
        """Rank r starts with `blocks[r]`, and every rank ends with all."""
        rank = self.rank
        right, left = (rank + 1) % self.size, (rank - 1) % self.size
        for turn in range(self.size - 1):
            self.swap({right: blocks[rank - turn]}, {left: blocks[left - turn]})

    def alltoall(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> None:
        if self._is_small(outgoing):
            return super().alltoall(outgoing, incoming)
        incoming[self.rank] = outgoing[self.rank]
        for turn in range(1, self.size):
            to, source = (self.rank + turn) % self.size, (self.rank - turn) % self.size
            self.swap({to: outgoing[to]}, {source: incoming[source]})
