"""The `DataPath` of PyTorch's NCCL and Gloo. Both run this code, and differ only in their streams.

On NCCL, a work's `wait` makes the current stream wait, and not the host.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ddp.comm.paths.transfers import ByPeer, fold_rows

_OPERATORS = {"sum": "SUM", "mean": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}
# The libraries would round a narrower type after every addition.
_REDUCED_BY_THE_LIBRARY = (torch.float32, torch.float64, torch.int32, torch.int64)
_PIECE_BYTES = 1 << 26  # bounds the scratch memory


class Span(NamedTuple):
    """The values `low:high` of a flat tensor, and the rank that needs them."""

    low: int
    high: int
    rank: int


class LibraryPath:
    """One communicator of NCCL or Gloo. Its tensors must be on `device`: see `take`."""

    def __init__(self, name: str, backend: Any, device: torch.device) -> None:
        self.name = name
        self.backend = backend
        self.device = device
        self.rank: int = backend.rank()
        self.size: int = backend.size()
        # Starts an operation, and returns its work. On a GPU, it is replaced by one that journals.
        self.launch: Callable[[Callable[[], Any]], Any] = lambda operation: operation()

    def take(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device)

    def _run(self, operation: Callable[..., Any], *arguments: object) -> None:
        self.launch(lambda: operation(*arguments)).wait()

    @torch.inference_mode()  # the one mode in which every tensor may be written to
    def allreduce(self, tensor: torch.Tensor, op: str) -> None:
        flat = tensor.view(-1)
        if not flat.numel():
            return
        if flat.dtype in _REDUCED_BY_THE_LIBRARY and op in _OPERATORS:
            options = dist.AllreduceOptions()
            options.reduceOp = getattr(dist.ReduceOp, _OPERATORS[op])
            self._run(self.backend.allreduce, [flat], options)
            if op == "mean":
                flat.div_(self.size)
            return
        # For any other dtype or op, rank r reduces row r itself, and the library only moves bytes.
        for piece in flat.split(_PIECE_BYTES // flat.itemsize):
            width = math.ceil(len(piece) / self.size)
            rows = piece.new_zeros(self.size, width)
            rows.view(-1)[: len(piece)] = piece
            incoming = torch.empty_like(rows)
            self.alltoall(rows, incoming)
            rows[self.rank] = fold_rows(incoming, op)
            self.allgather(rows.view(-1), [row * width for row in range(self.size + 1)])
            piece.copy_(rows.view(-1)[: len(piece)])

    def reduce_scatter(self, flat: torch.Tensor, spans: list[Span]) -> None:
        """Give each span's rank the mean of that span. On the other ranks it is left undefined."""
        if flat.dtype not in _REDUCED_BY_THE_LIBRARY:
            return self.allreduce(flat, "mean")
        for span in spans:  # one reduce each, as torch's own does for parts of unequal size
            options = dist.ReduceOptions()
            options.rootRank = span.rank
            part = flat[span.low : span.high]
            self._run(self.backend.reduce, [part], options)
            if span.rank == self.rank:
                part.div_(self.size)

    def broadcast(self, flat: torch.Tensor, root: int) -> None:
        if flat.numel():
            options = dist.BroadcastOptions()
            options.rootRank = root
            self._run(self.backend.broadcast, [_bytes(flat)], options)

    def allgather(self, flat: torch.Tensor, bounds: list[int]) -> None:
        parts = [flat[low:high] for low, high in itertools.pairwise(bounds)]
        width = max(map(len, parts))
        if not width:
            return
        if width * self.size == len(flat):
            self._run(self.backend._allgather_base, _bytes(flat), _bytes(parts[self.rank]))
            return
        rows = flat.new_zeros(self.size, width)  # the libraries want equal parts
        rows[self.rank, : len(parts[self.rank])] = parts[self.rank]
        self.allgather(rows.view(-1), [row * width for row in range(self.size + 1)])
        unpadded = [row[: len(part)] for row, part in zip(rows, parts, strict=True)]
        torch._foreach_copy_(parts, unpadded)

    def alltoall(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> None:
        self._alltoall_bytes(_bytes(outgoing), _bytes(incoming), sent_sizes=[], received_sizes=[])

    def swap(self, outgoing: ByPeer, incoming: ByPeer) -> None:
        """Do as `MpiPath.swap`, except that every rank of the group must call it."""
        nothing = torch.empty(0, dtype=torch.uint8, device=self.device)
        peers = range(self.size)
        sent = [_bytes(outgoing[peer]) if peer in outgoing else nothing for peer in peers]
        wanted = [_bytes(incoming[peer]) if peer in incoming else nothing for peer in peers]
        sent_sizes = [len(part) for part in sent]
        received_sizes = [len(part) for part in wanted]
        received = nothing.new_empty(sum(received_sizes))
        self._alltoall_bytes(torch.cat(sent), received, sent_sizes, received_sizes)
        torch._foreach_copy_(wanted, received.split(received_sizes))

    def _alltoall_bytes(
        self,
        sent: torch.Tensor,
        received: torch.Tensor,
        sent_sizes: list[int],
        received_sizes: list[int],
    ) -> None:
        """Empty lists of sizes stand for equal parts."""
        options = dist.AllToAllOptions()
        self._run(self.backend.alltoall_base, received, sent, received_sizes, sent_sizes, options)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    # A tensor of one value or none may have any stride, which `view` would refuse.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
