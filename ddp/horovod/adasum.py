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
    """In place, and each tensor on its own. All have one dtype.

    A rank works on its slice of every rank's values, so all end with the same bits.
    """
    device = tensors[0].device
    slices = [tensor.reshape(-1).to(device).tensor_split(group.size) for tensor in tensors]
    by_rank = list(zip(*slices, strict=True))
    widths = [[len(part) for part in parts] for parts in by_rank]
    rows = tensors[0].new_empty(group.size, sum(widths[group.rank]))
    outgoing = dict(enumerate(map(torch.cat, by_rank)))
    all_to_all.deliver(group, "alltoall", label, outgoing, dict(enumerate(rows)), "(Adasum)")
    blocks = list(rows.double().split(widths[group.rank], dim=1))
    while len(blocks[0]) > 1:
        blocks = _pair_up(group, blocks, label)
    whole = collectives.concatenate(group, torch.cat(blocks, dim=1)[0].to(rows.dtype), label)
    parts = whole.split([width for each in widths for width in each])
    for index, tensor in enumerate(tensors):
        tensor.copy_(torch.cat(parts[index :: len(tensors)]).view(tensor.shape))


def _pair_up(group: Group, blocks: list[torch.Tensor], label: str) -> list[torch.Tensor]:
    """One level of the tree. A block has a row for each vector, and an odd last one stays."""
    paired = len(blocks[0]) // 2 * 2
    pairs = [(block[0:paired:2], block[1:paired:2]) for block in blocks]
    products = torch.stack(
        [torch.stack([(a * b).sum(1), (a * a).sum(1), (b * b).sum(1)]) for a, b in pairs]
    )
    allreduce(group, products, "sum", label)
    dots, squares = products[:, :1], products[:, 1:]
    weights = torch.where(squares < _NEGLIGIBLE, 1.0, 1 - dots / (2 * squares)).unsqueeze(-1)
    return [
        torch.cat([of_a * a + of_b * b, block[paired:]])
        for (a, b), (of_a, of_b), block in zip(pairs, weights, blocks, strict=True)
    ]
