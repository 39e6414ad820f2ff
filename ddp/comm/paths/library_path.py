"""The `DataPath` of PyTorch's NCCL and Gloo. Both run this code, and differ only in their streams.

On NCCL, a work's `wait` makes the current stream wait, and not the host.
"""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ddp.comm.paths.transfers import ByPeer, fold_rows

Follow = Callable[[], contextlib.AbstractContextManager[None]]

_OPERATORS = {"sum": "SUM", "mean": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}
# The libraries would round a narrower type after every addition.
_REDUCED_BY_THE_LIBRARY = (torch.float32, torch.float64, torch.int32, torch.int64)
_PIECE_BYTES = 1 << 26  # bounds the scratch memory


class Span(NamedTuple):
    """Some values of a flat tensor, and the rank that needs them."""

    low: int
    high: int
    rank: int


class LibraryPath:
    """One communicator of NCCL or Gloo. Its tensors must be on `device`: see `take`."""

    def __init__(self, name: str, backend: Any, device: torch.device) -> None:
        self.name, self.backend, self.device = name, backend, device
        self.rank: int = backend.rank()
        self.size: int = backend.size()
        self.follow: Follow = contextlib.nullcontext  # is entered around each operation

    def take(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device)

    def _run(self, operation: Callable[..., Any], *arguments: object) -> None:
        with self.follow():
            operation(*arguments).wait()

    @torch.inference_mode()  # in which a tensor that was made in that mode may be written too
    def allreduce(self, tensor: torch.Tensor, op: str) -> None:
        if not (flat := tensor.view(-1)).numel():
            return
        if flat.dtype in _REDUCED_BY_THE_LIBRARY and op in _OPERATORS:
            options = dist.AllreduceOptions()
            options.reduceOp = getattr(dist.ReduceOp, _OPERATORS[op])
            self._run(self.backend.allreduce, [flat], options)
            if op == "mean":
                flat.div_(self.size)
            return
        for piece in flat.split(_PIECE_BYTES // flat.itemsize):
            rows = piece.new_zeros(self.size, width := -(-len(piece) // self.size))
            rows.view(-1)[: len(piece)] = piece
            self.alltoall(rows, incoming := torch.empty_like(rows))
            rows[self.rank] = fold_rows(incoming, op)
            self.allgather(rows.view(-1), [row * width for row in range(self.size + 1)])
            piece.copy_(rows.view(-1)[: len(piece)])

    def reduce_scatter(self, flat: torch.Tensor, spans: list[Span]) -> None:
        """Each span's mean arrives on its rank. What the others then hold there is undefined."""
        if flat.dtype not in _REDUCED_BY_THE_LIBRARY:
            return self.allreduce(flat, "mean")
        for span in spans:  # as torch's own does for parts of unequal size
            options = dist.ReduceOptions()
            options.rootRank = span.rank
            self._run(self.backend.reduce, [part := flat[span.low : span.high]], options)
            if span.rank == self.rank:
                part.div_(self.size)

    def broadcast(self, flat: torch.Tensor, root: int) -> None:
        if flat.numel():
            options = dist.BroadcastOptions()
            options.rootRank = root
            self._run(self.backend.broadcast, [_bytes(flat)], options)

    def allgather(self, flat: torch.Tensor, bounds: list[int]) -> None:
        parts = [flat[low:high] for low, high in itertools.pairwise(bounds)]
        if not (width := max(map(len, parts))):
            return
        if width * self.size == len(flat):
            self._run(self.backend._allgather_base, _bytes(flat), _bytes(parts[self.rank]))
            return
        rows = flat.new_zeros(self.size, width)  # the libraries want equal parts
        rows[self.rank, : len(parts[self.rank])] = parts[self.rank]
        self.allgather(rows.view(-1), [row * width for row in range(self.size + 1)])
        torch._foreach_copy_(
            parts, [row[: len(part)] for row, part in zip(rows, parts, strict=True)]
        )

    def alltoall(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> None:
        self._exchange(_bytes(outgoing), [], _bytes(incoming), [])

    def swap(self, outgoing: ByPeer, incoming: ByPeer) -> None:
        """Unlike MPI's, it needs every rank of the group."""
        nothing = torch.empty(0, dtype=torch.uint8, device=self.device)
        sent, wanted = (
            [_bytes(side[peer]) if peer in side else nothing for peer in range(self.size)]
            for side in (outgoing, incoming)
        )
        received = nothing.new_empty(sum(sizes := [*map(len, wanted)]))
        self._exchange(torch.cat(sent), [*map(len, sent)], received, sizes)
        torch._foreach_copy_(wanted, received.split(sizes))

    def _exchange(
        self, sent: torch.Tensor, sent_sizes: list[int], received: torch.Tensor, sizes: list[int]
    ) -> None:
        options = dist.AllToAllOptions()
        self._run(self.backend.alltoall_base, received, sent, sizes, sent_sizes, options)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    # A tensor of one value or none may have any stride, which `view` would refuse.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
