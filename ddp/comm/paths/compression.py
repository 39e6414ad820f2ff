"""An allreduce with 16-bit floats on the wire, and sums in float32.

MPI's own would round after every addition. Here a value is rounded twice, whatever the number of
ranks: on its way to the rank that sums it, and on the way back.
"""

import math

import torch

from ddp.comm.paths import transfers
from ddp.comm.paths.one_thread import on_one_thread

WIRE_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
COMPRESSIBLE = (torch.float32, torch.float64)
# A tensor is reduced in pieces, each with a row for every rank. Both are counts of values.
_ROW_COUNT = 1 << 18
_LARGEST_PIECE_COUNT = 1 << 24


@on_one_thread
def scaled_sum(
    path: transfers.DataPath, flat: torch.Tensor, scale: float, wire: torch.dtype
) -> None:
    """Replace `flat` by `scale` times its sum over the ranks, sending values of dtype `wire`."""
    ranks = path.size
    for piece in flat.split(min(ranks * _ROW_COUNT, _LARGEST_PIECE_COUNT)):
        outgoing = piece.new_empty(ranks, math.ceil(len(piece) / ranks), dtype=wire)
        outgoing.view(-1)[: len(piece)] = piece
        outgoing.view(-1)[len(piece) :] = 0
        incoming = torch.empty_like(outgoing)
        path.alltoall(outgoing, incoming)
        total = transfers.fold_rows(incoming, "sum")
        outgoing[path.rank] = total.mul_(scale)
        bounds = [row * len(total) for row in range(ranks + 1)]
        path.allgather(outgoing.view(-1), bounds)
        piece.copy_(outgoing.view(-1)[: len(piece)])
