"""The collectives that return a new tensor. Their gradients are those that Horovod gives."""

from collections.abc import Callable
from typing import Any

import torch

from ddp.comm.collectives import require_dense
from ddp.horovod import operations
from ddp.horovod.basics import Unsupported, global_process_set, rank
from ddp.horovod.compression import Compression
from ddp.horovod.operations import Average, Splits, Sum, synchronize


class _Linear(torch.autograd.Function):
    """Ties the result of a collective to its input."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, result: list[torch.Tensor], adjoint: Any) -> Any:
        ctx.adjoint = adjoint
        return result.pop()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return ctx.adjoint(gradient), None, None


def _tied(tensor: torch.Tensor, result: Any, adjoint: Callable[[torch.Tensor], Any]) -> Any:
    apply: Callable[..., Any] = _Linear.apply
    return apply(tensor, [result], adjoint) if tensor.requires_grad else result


def allreduce(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: object = global_process_set,
) -> Any:
    chosen, scales = operations.chosen_op(average, op), (prescale_factor, postscale_factor)
    require_dense(tensor, "allreduce")
    small, context = compression.compress(tensor)
    handle = operations.allreduce_async(small, None, name, chosen, *scales, process_set)

    def adjoint(gradient: torch.Tensor) -> Any:
        if chosen not in (Average, Sum):
            raise Unsupported("the gradient of Min, Max or Product", "Detach the tensor first.")
        return allreduce(gradient, None, None, Compression.none, chosen, *scales)

    return compression.decompress(_tied(small, synchronize(handle), adjoint), context)


def allgather(
    tensor: torch.Tensor, name: str | None = None, process_set: object = global_process_set
) -> Any:
    whole = synchronize(operations.allgather_async(tensor, name, process_set))
    shape = tensor.shape

    def adjoint(gradient: torch.Tensor) -> Any:
        counts = allgather(torch.tensor(shape[:1] or [1])).tolist()
        return allreduce(gradient).split(counts)[rank()].reshape(shape)

    return _tied(tensor, whole, adjoint)


def broadcast(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: object = global_process_set,
) -> Any:
    copy = synchronize(operations.broadcast_async(tensor, root_rank, name, process_set))
    return _tied(tensor, copy, lambda gradient: allreduce(gradient) * (rank() == root_rank))


def alltoall(
    tensor: torch.Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: object = global_process_set,
) -> Any:
    """With `splits`, it returns the received splits too."""
    require_dense(tensor, "alltoall")
    given = [] if splits is None else splits  # ranks may have unlike numbers of rows even so
    output, received = synchronize(operations.alltoall_async(tensor, given, name, process_set))
    output = _tied(tensor, output, lambda gradient: alltoall(gradient, received)[0])
    return output if splits is None else (output, received)
