"""For the trainer on NCCL or Gloo: each rank gets only its own slice's gradients averaged.

With the all-gather of the weights, a step then moves no more than one allreduce would. It is not
for other programs, whose code between backward and the update expects a whole `.grad`.
"""

import torch

from ddp.comm.ops.allreduce import allreduce
from ddp.comm.paths.library_path import Span
from ddp.sync.averaging.gpu_buffer import GpuBuffer
from ddp.sync.buckets import Bucket
from ddp.sync.reducer import Reducer
from ddp.sync.sharded import ShardedOptimizer
from ddp.sync.shards import Piece


class ScatteringOptimizer(ShardedOptimizer):
    """A sharded optimizer whose gradients can be reduce-scattered instead of allreduced."""

    def _all_pieces(self) -> dict[torch.Tensor, Piece]:
        return {piece.parameter: piece for group in self._pieces for piece in group}

    def scatter_gradients(self) -> None:
        """From now on average only this rank's slice of each `.grad`. The rest is undefined."""
        pieces = self._all_pieces()
        for reducer in set(filter(None, map(Reducer.of, pieces))):
            for bucket in reducer.layout.buckets:
                if isinstance(bucket.buffer, GpuBuffer):
                    bucket.buffer.owners = _owners(bucket, pieces)

    def clip_gradients(self, limit: float) -> None:
        """Clip as `clip_grad_norm_` does, taking the norm from each rank's slices. Collective."""
        pieces = self._all_pieces().values()
        graded = [(p, grad) for p in pieces if (grad := p.parameter.grad) is not None]
        if not graded:
            return
        norms = torch._foreach_norm([piece.cut(grad) for piece, grad in graded])
        squares = torch.stack([norm.double() for norm in norms]).square().sum()
        allreduce(self._world, squares, "sum", "gradient norm")
        scale = (limit / (squares.sqrt() + 1e-6)).clamp(max=1)
        torch._foreach_mul_([grad for _, grad in graded], scale)


def _owners(bucket: Bucket, pieces: dict[torch.Tensor, Piece]) -> list[Span]:
    """Return which rank needs each stretch of the bucket, or nothing if all need all of it."""
    spans: list[Span] = []
    for slot in bucket.slots:
        if slot.parameter not in pieces:
            return []
        for low, high, rank in pieces[slot.parameter].owners:
            # Neighbouring parts of one rank become one span.
            first = spans.pop().low if spans and spans[-1].rank == rank else slot.start + low
            spans.append(Span(first, slot.start + high, rank))
    return spans
