"""torch.distributed's collectives in terms of ours."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ddp.comm.core.group import Group
from ddp.comm.ops import all_to_all, collectives
from ddp.comm.ops.allreduce import allreduce as allreduce_tensor
from ddp.comm.paths.tensors import for_mpi, write_back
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
    "PREMUL_SUM": "sum",
}


@dataclass(frozen=True)
class Operator:
    """A reduction, before which each rank may multiply its values by a factor of its own."""

    name: str
    factor: float | torch.Tensor | None = None

    def scaled(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.factor is None:
            return tensor
        if not (tensor.is_floating_point() or tensor.is_complex()):
            raise UsageError(
                f"ReduceOp.PREMUL_SUM cannot scale {tensor.dtype} values.\n"
                "Convert the tensor to float32 or float64."
            )
        factor = self.factor.reshape(()) if isinstance(self.factor, torch.Tensor) else self.factor
        return tensor * factor


def operator_of(options: Any) -> Operator:
    """Read the reduction from a collective's options, or from a bare ReduceOp."""
    op: Any = dist.ReduceOp.SUM if options is None else getattr(options, "reduceOp", options)
    name = getattr(op, "op", op).name
    if name not in _OPERATORS:
        raise UsageError(
            f"ddp.torch_backend does not support ReduceOp.{name}.\n"
            f"Use one of {', '.join(_OPERATORS)}."
        )
    if name != "PREMUL_SUM":
        return Operator(_OPERATORS[name])
    _, factor = op.__getstate__()  # older versions of torch show the factor only to pickle
    return Operator(_OPERATORS[name], factor)


def allreduce(group: Group, tensors: Tensors, op: Operator, site: Site) -> None:
    for tensor in tensors:
        total = op.scaled(tensor)
        if not tensor.is_sparse:
            allreduce_tensor(group, total, op.name, "", site)
        elif op.name == "sum":
            total = collectives.sum_sparse(group, total, "")
        else:
            raise UsageError(
                f"allreduce cannot take the {op.name} of sparse tensors.\nUse the sum."
            )
        if total is not tensor:
            tensor.copy_(total)


def reduce(group: Group, tensor: torch.Tensor, op: Operator, root: int, site: Site) -> None:
    collectives.require_root(group, root, "reduce")
    total = op.scaled(tensor if group.rank == root else tensor.clone())
    allreduce_tensor(group, total, op.name, f"reduce to rank {group.members[root]}", site)
    if group.rank == root and total is not tensor:
        tensor.copy_(total)


def allgather(group: Group, outputs: Tensors, tensor: torch.Tensor) -> None:
    alltoall(group, outputs, [tensor] * group.size, "allgather")


def gather(group: Group, outputs: Tensors, tensor: torch.Tensor, root: int) -> None:
    collectives.require_root(group, root, "gather")
    incoming = _one_each(group, "gather", outputs) if group.rank == root else {}
    all_to_all.deliver(group, "gather", "", {root: tensor}, incoming, arguments=f"(to rank {root})")


def gather_whole(group: Group, output: torch.Tensor, tensor: torch.Tensor, root: int) -> None:
    """Gather into one tensor on `root`, rather than into a list."""
    if group.rank != root:
        return gather(group, [], tensor, root)
    if output.numel() != group.size * tensor.numel():
        raise UsageError(
            f"gather got room for {output.numel():,} values from inputs of {tensor.numel():,}.\n"
            f"Give {group.size} times as much as each rank sends."
        )
    whole = for_mpi(output, "gather")
    gather(group, whole.view(group.size, *tensor.shape).unbind(), tensor, root)
    write_back(output, whole)


def scatter(group: Group, output: torch.Tensor, inputs: Tensors, root: int) -> None:
    collectives.require_root(group, root, "scatter")
    outgoing = _one_each(group, "scatter", inputs) if group.rank == root else {}
    all_to_all.deliver(
        group, "scatter", "", outgoing, {root: output}, arguments=f"(from rank {root})"
    )


def alltoall(group: Group, outputs: Tensors, inputs: Tensors, op: str = "alltoall") -> None:
    all_to_all.deliver(group, op, "", _one_each(group, op, inputs), _one_each(group, op, outputs))


def reduce_scatter(group: Group, output: torch.Tensor, inputs: Tensors, op: Operator) -> None:
    _one_each(group, "reduce_scatter", inputs)
    all_to_all.reduce_scatter(group, output, list(map(op.scaled, inputs)), op.name, "")


def reduce_scatter_whole(
    group: Group, output: torch.Tensor, whole: torch.Tensor, op: Operator
) -> None:
    """Reduce-scatter from one tensor, rather than from a list."""
    if whole.numel() != group.size * output.numel():
        raise UsageError(
            f"reduce_scatter got {whole.numel():,} values for outputs of {output.numel():,}.\n"
            f"Give {group.size} times as many as each rank is to get."
        )
    reduce_scatter(group, output, whole.reshape(group.size, output.numel()).unbind(), op)


def _one_each(group: Group, op: str, tensors: Tensors) -> dict[int, torch.Tensor]:
    """Return the tensors by rank, and raise unless there is one for each."""
    if len(tensors) != group.size:
        raise UsageError(f"{op} got {len(tensors)} tensors.\nGive {group.size}, one for each rank.")
    return dict(enumerate(tensors))
