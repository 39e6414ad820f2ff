"""Ends a step: agrees which gradients exist, averages what missed its bucket, and sets `.grad`.

By now the buckets are averaged, and whatever else is in a `.grad` is a leftover: a sparse
gradient, or one that arrived after its bucket had left.
"""

from array import array

import torch
from mpi4py import MPI
from torch import nn

from ddp.comm.core.group import Group
from ddp.comm.ops import collectives
from ddp.comm.ops.allreduce import allreduce
from ddp.sync.averaging.slots import Slot, gradient_type
from ddp.sync.buckets import Layout

# The flags of a parameter, which say where any rank has a gradient for it.
_IN_BUCKET = 1
_DENSE_LEFTOVER = 2
_SPARSE_LEFTOVER = 4


def close_step(group: Group, layout: Layout, count: int) -> bool:
    """Give each parameter that got a gradient on any rank its averaged `.grad`. Collective.

    Returns whether all ranks gave the same `count`, which travels in the same allreduce.
    """
    flags = array("i", [_IN_BUCKET if s and s.placed else _flags(p, s) for p, s in layout.places])
    # Sent as one bit, so that the bitwise or has a single bit set only if the ranks agree.
    flags.append(1 << min(max(count, 0), 30))
    arguments = f"(gradient layout {layout.key})"
    with group.call("allreduce", "used parameters", arguments, len(flags) * flags.itemsize):
        group.mpi.Allreduce(MPI.IN_PLACE, [flags, MPI.INT], MPI.BOR)
    counts = flags.pop()

    for (parameter, slot), flag, (name, _) in zip(layout.places, flags, layout.named, strict=True):
        if flag == _IN_BUCKET and slot and slot.graph is None:
            if not slot.placed:
                parameter.grad = slot.alias()
        elif flag:
            _assemble(group, name, parameter, slot, flag)
    return counts.bit_count() == 1


def _assemble(
    group: Group, name: str, parameter: nn.Parameter, slot: Slot | None, flag: int
) -> None:
    """Set `.grad` for a parameter that has a leftover on some rank, or a graph on this one."""
    if slot and slot.placed:
        parameter.grad = None
    own_parts = [parameter.grad, slot.graph if slot else None]
    average = slot.alias() if slot and flag & _IN_BUCKET else None
    if flag != _IN_BUCKET:
        reduce = _average_dense if flag & _DENSE_LEFTOVER else _average_sparse
        leftover = reduce(group, parameter, f"gradient of {name}")
        average = leftover if average is None else average.add_(leftover)
    assert average is not None
    for part in own_parts:
        if part is not None and part.requires_grad:
            # The averaged value, with this rank's graph: differentiating it again, and
            # averaging that, gives what one process would get.
            with torch.enable_grad():
                average = average + (part - part.detach())
    parameter.grad = average
    if slot:
        slot.graph = None


def _flags(parameter: nn.Parameter, slot: Slot | None) -> int:
    flags = _IN_BUCKET if slot and slot.filled else 0
    if (grad := parameter.grad) is not None:
        flags |= _SPARSE_LEFTOVER if grad.is_sparse else _DENSE_LEFTOVER
    return flags


def _average_dense(group: Group, parameter: nn.Parameter, label: str) -> torch.Tensor:
    total = torch.zeros_like(parameter, dtype=gradient_type(parameter))
    if parameter.grad is not None:
        total.add_(parameter.grad.detach())
    allreduce(group, total, "mean", label)
    return total


def _average_sparse(group: Group, parameter: nn.Parameter, label: str) -> torch.Tensor:
    grad = parameter.grad
    # A rank without a gradient must learn how the others index theirs.
    sparse_dims = torch.tensor(0 if grad is None else grad.sparse_dim(), device="cpu")
    allreduce(group, sparse_dims, "max", label)
    dims = int(sparse_dims)
    if grad is None:
        indices = parameter.new_empty(dims, 0, dtype=torch.int64)
        values = parameter.new_empty(0, *parameter.shape[dims:], dtype=gradient_type(parameter))
        grad = torch.sparse_coo_tensor(
            indices, values, parameter.shape, device=parameter.device, check_invariants=False
        )
    return collectives.sum_sparse(group, grad.detach().coalesce() / group.size, label)
