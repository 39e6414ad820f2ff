"""Horovod's ops, and how the ranks carry one out once they have agreed on it."""

from collections.abc import Sequence

import torch

from ddp.comm.core.group import Group
from ddp.comm.ops import all_to_all
from ddp.comm.ops.allreduce import allreduce as allreduce_tensor
from ddp.comm.ops.allreduce import describe_reduction
from ddp.comm.paths.transfers import WIDER, type_name
from ddp.horovod import adasum
from ddp.horovod.errors import Unsupported
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.frames import Site

Average, Sum, Adasum, Min, Max, Product = range(6)
NAMES = {Average: "mean", Sum: "sum", Adasum: "Adasum", Min: "min", Max: "max", Product: "prod"}


def chosen_op(average: bool | None, op: int | None) -> int:
    """Return the op that a call asks for. `average` is Horovod's older way to choose one."""
    if average is not None and op is not None:
        raise UsageError("allreduce got both average and op.\nGive op alone.")
    if op is None:
        return Average if average is None or average else Sum
    if op not in NAMES:
        raise Unsupported(f"op={op!r}", "Use hvd.Average.")
    return op


def require_reducible(op: int, dtype: torch.dtype) -> None:
    if op != Adasum:
        describe_reduction("sum" if _is_integer_mean(op, dtype) else NAMES[op], dtype, 0)
    elif not dtype.is_floating_point:
        raise UsageError(
            f"Adasum cannot combine {type_name(dtype)} values.\nConvert the tensor to float32."
        )


def _is_integer_mean(op: int, dtype: torch.dtype) -> bool:
    """Whether this is a mean of integers, which is summed in a wider type and rounded down."""
    return op == Average and not (dtype.is_floating_point or dtype.is_complex)


def scale(tensors: Sequence[torch.Tensor], factor: float) -> None:
    if factor == 1:
        return
    for tensor in tensors:
        tensor.copy_(tensor * factor)  # `mul_` would refuse a float factor for integers


def allreduce(
    group: Group, tensors: Sequence[torch.Tensor], op: int, label: str, site: Site = ()
) -> None:
    """Reduce the tensors in place, with one collective for each dtype among them."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor for tensor in tensors if tensor.dtype == dtype]
        if op == Adasum:
            adasum.combine(group, alike, label)
        elif len(alike) == 1:
            _allreduce_one(group, alike[0], op, label, site)
        else:
            flat = torch.cat([tensor.reshape(-1).to(alike[0].device) for tensor in alike])
            _allreduce_one(group, flat, op, label, site)
            for tensor, part in zip(alike, flat.split([t.numel() for t in alike]), strict=True):
                tensor.copy_(part.view(tensor.shape))


def _allreduce_one(group: Group, tensor: torch.Tensor, op: int, label: str, site: Site) -> None:
    if _is_integer_mean(op, tensor.dtype):
        total = tensor.to(WIDER.get(tensor.dtype, tensor.dtype))
        allreduce_tensor(group, total, "sum", label, site)
        tensor.copy_(total // group.size)
    else:
        allreduce_tensor(group, tensor, NAMES[op], label, site)


def reducescatter(group: Group, rows: torch.Tensor, op: int, label: str) -> torch.Tensor:
    """Return this rank's rows of the result. Of an uneven split, the first ranks get one more."""
    if _is_integer_mean(op, rows.dtype):
        total = reducescatter(group, rows.to(WIDER.get(rows.dtype, rows.dtype)), Sum, label)
        return (total // group.size).to(rows.dtype)
    parts = rows.tensor_split(group.size)
    output = torch.empty_like(parts[group.rank])
    all_to_all.reduce_scatter(group, output, parts, NAMES[op], label)
    return output
