"""Adaptive summation (Maleki and others, "Scaling Distributed Training with Adaptive Summation").

Two vectors combine as (1 - a.b / 2|a|^2) a + (1 - a.b / 2|b|^2) b: their sum if they are
orthogonal, and their mean if they are equal. Neighbouring ranks are paired, and then the pairs.
"""

from collections.abc import Sequence

import torch

from ddp.comm.core.group import Group
from ddp.comm.ops import all_to_all, collectives
from ddp.comm.ops.allreduce import allreduce

_NEGLIGIBLE = torch.finfo(torch.float64).tiny ** 0.5  # of a squared norm


def combine(group: Group, tensors: Sequence[torch.Tensor], label: str) -> None:
    """Replace each tensor by its Adasum over the ranks. All must have one dtype.

    Each rank combines one slice of every rank's values, and the slices are then gathered. So all
    ranks end with the same bits.
    """
    device = tensors[0].device
    slices = [tensor.reshape(-1).to(device).tensor_split(group.size) for tensor in tensors]
    by_rank = list(zip(*slices, strict=True))
    widths = [[len(part) for part in parts] for parts in by_rank]
    rows = tensors[0].new_empty(group.size, sum(widths[group.rank]))  # one from each rank
    outgoing = dict(enumerate(map(torch.cat, by_rank)))
    incoming = dict(enumerate(rows))
    all_to_all.deliver(group, "alltoall", label, outgoing, incoming, arguments="(Adasum)")
    blocks = list(rows.double().split(widths[group.rank], dim=1))  # one for each tensor
    while len(blocks[0]) > 1:
        blocks = _pair_up(group, blocks, label)
    combined = torch.cat(blocks, dim=1)[0].to(rows.dtype)
    whole = collectives.concatenate(group, combined, label)
    parts = whole.split([width for each in widths for width in each])
    for index, tensor in enumerate(tensors):
        tensor.copy_(torch.cat(parts[index :: len(tensors)]).view(tensor.shape))


def _pair_up(group: Group, blocks: list[torch.Tensor], label: str) -> list[torch.Tensor]:
    """Combine neighbouring rows of each block in pairs. An odd last row is kept as it is."""
    paired = len(blocks[0]) // 2 * 2
    pairs = [(block[0:paired:2], block[1:paired:2]) for block in blocks]
    products = torch.stack(
        [torch.stack([(a * b).sum(1), (a * a).sum(1), (b * b).sum(1)]) for a, b in pairs]
    )
    allreduce(group, products, "sum", label)
    dots, squares = products.split([1, 2], dim=1)
    weights = torch.where(squares < _NEGLIGIBLE, 1.0, 1 - dots / (2 * squares)).unsqueeze(-1)
    return [
        torch.cat([weight_a * a + weight_b * b, block[paired:]])
        for (a, b), (weight_a, weight_b), block in zip(pairs, weights, blocks, strict=True)
    ]
