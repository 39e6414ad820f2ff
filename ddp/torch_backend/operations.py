"""torch.distributed's collectives in terms of ours."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ddp.comm import all_to_all, collectives
from ddp.comm.group import Group
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.frames import Site

Tensors = Sequence[torch.Tensor]

_OPERATORS = {
    "SUM": "sum",
    "AVG": "mean",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}


def operator_of(options: Any) -> str:
    """From a collective's options, or from a bare ReduceOp."""
    op = dist.ReduceOp.SUM if options is None else getattr(options, "reduceOp", options)
    name = getattr(op, "op", op).name
    if name not in _OPERATORS:
        raise UsageError(
            f"ddp.torch_backend does not support ReduceOp.{name}.\n"
            f"Use one of {', '.join(_OPERATORS)}."
        )
    return _OPERATORS[name]


def allreduce(group: Group, tensors: Tensors, op: str, site: Site) -> None:
    for tensor in tensors:
        if not tensor.is_sparse:
            collectives.allreduce(group, tensor, op, "", site)
        elif op == "sum":
            tensor.copy_(collectives.sum_sparse(group, tensor, ""))
        else:
            raise UsageError(f"allreduce cannot take the {op} of sparse tensors.\nUse the sum.")


def reduce(group: Group, tensor: torch.Tensor, op: str, root: int, site: Site) -> None:
    collectives.require_root(group, root, "reduce")
    total = tensor if group.rank == root else tensor.clone()
    collectives.allreduce(group, total, op, f"reduce to rank {group.members[root]}", site)


def allgather(group: Group, outputs: Tensors, tensor: torch.Tensor) -> None:
    alltoall(group, outputs, [tensor] * group.size, "allgather")


def gather(group: Group, outputs: Tensors, tensor: torch.Tensor, root: int) -> None:
    collectives.require_root(group, root, "gather")
    incoming = _one_each(group, "gather", outputs) if group.rank == root else {}
    all_to_all.deliver(group, "gather", "", {root: tensor}, incoming, f"(to rank {root})")


def gather_whole(group: Group, output: torch.Tensor, tensor: torch.Tensor, root: int) -> None:
    if group.rank != root:
        return gather(group, [], tensor, root)
    if output.numel() != group.size * tensor.numel():
        raise UsageError(
            f"gather got room for {output.numel():,} values from inputs of {tensor.numel():,}.\n"
            f"Give {group.size} times as much as each rank sends."
        )
    whole = collectives.for_mpi(output, "gather")
    gather(group, whole.view(group.size, *tensor.shape).unbind(), tensor, root)
    collectives.write_back(output, whole)


def scatter(group: Group, output: torch.Tensor, inputs: Tensors, root: int) -> None:
    collectives.require_root(group, root, "scatter")
    outgoing = _one_each(group, "scatter", inputs) if group.rank == root else {}
    all_to_all.deliver(group, "scatter", "", outgoing, {root: output}, f"(from rank {root})")


def alltoall(group: Group, outputs: Tensors, inputs: Tensors, op: str = "alltoall") -> None:
    all_to_all.deliver(group, op, "", _one_each(group, op, inputs), _one_each(group, op, outputs))


def reduce_scatter(group: Group, output: torch.Tensor, inputs: Tensors, op: str) -> None:
    _one_each(group, "reduce_scatter", inputs)
    all_to_all.reduce_scatter(group, output, inputs, op, "")


def reduce_scatter_whole(group: Group, output: torch.Tensor, whole: torch.Tensor, op: str) -> None:
    if whole.numel() != group.size * output.numel():
        raise UsageError(
            f"reduce_scatter got {whole.numel():,} values for outputs of {output.numel():,}.\n"
            f"Give {group.size} times as many as each rank is to get."
        )
    reduce_scatter(group, output, whole.reshape(group.size, output.numel()).unbind(), op)


def _one_each(group: Group, op: str, tensors: Tensors) -> dict[int, torch.Tensor]:
    if len(tensors) != group.size:
        raise UsageError(f"{op} got {len(tensors)} tensors.\nGive {group.size}, one for each rank.")
    return dict(enumerate(tensors))
