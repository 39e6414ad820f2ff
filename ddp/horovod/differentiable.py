"""The collectives that return new tensors. Their gradients are those that Horovod gives."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from ddp.comm.paths.tensors import require_dense
from ddp.horovod import operations
from ddp.horovod.basics import rank
from ddp.horovod.compression import Compression, compress_all, decompress_all
from ddp.horovod.errors import Unsupported
from ddp.horovod.handles import synchronize
from ddp.horovod.operations import Splits, Tensors, listed
from ddp.horovod.process_sets import ProcessSet, global_process_set
from ddp.horovod.reduction import Adasum, Average, Sum, chosen_op


class _Linear(torch.autograd.Function):
    """Ties the results of a collective to its inputs."""

    @staticmethod
    def forward(ctx: Any, results: Tensors, adjoint: Any, *_: torch.Tensor) -> Any:
        ctx.adjoint = adjoint
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return None, None, *ctx.adjoint(list(gradients))


def _tied(tensors: Tensors, results: Tensors, adjoint: Callable[[Tensors], Tensors]) -> Tensors:
    if not any(tensor.requires_grad for tensor in tensors):
        return results
    apply: Callable[..., Any] = _Linear.apply
    return list(apply(results, adjoint, *tensors))


def _require_linear(op: int) -> None:
    if op not in (Average, Sum, Adasum):
        raise Unsupported("the gradient of Min, Max or Product", "Detach the tensor first.")


def grouped_allreduce(
    tensors: Iterable[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensors:
    chosen = chosen_op(average, op)
    options = chosen, prescale_factor, postscale_factor, process_set
    small, contexts = compress_all(compression, listed(tensors, "allreduce"))
    results = synchronize(operations.grouped_allreduce_async(small, None, name, *options))

    def adjoint(gradients: Tensors) -> Tensors:
        _require_linear(chosen)
        return grouped_allreduce(gradients, None, None, Compression.none, *options)

    return decompress_all(compression, _tied(small, results, adjoint), contexts)


def allreduce(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return grouped_allreduce([tensor], *args, **kwargs)[0]


def grouped_allgather(
    tensors: Iterable[torch.Tensor],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensors:
    tensors = listed(tensors, "allgather")
    wholes = synchronize(operations.grouped_allgather_async(tensors, name, process_set))
    shapes = [tensor.shape for tensor in tensors]

    def adjoint(gradients: Tensors) -> Tensors:
        mine = torch.tensor([[shape[0] if shape else 1 for shape in shapes]], device="cpu")
        counts = allgather(mine, None, process_set).t().tolist()
        means, place = grouped_allreduce(gradients, process_set=process_set), process_set.rank()
        return [
            mean.split(rows)[place].reshape(shape)
            for mean, rows, shape in zip(means, counts, shapes, strict=True)
        ]

    return _tied(tensors, wholes, adjoint)


def allgather(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return grouped_allgather([tensor], *args, **kwargs)[0]


def grouped_reducescatter(
    tensors: Iterable[torch.Tensor],
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensors:
    small, contexts = compress_all(compression, listed(tensors, "reducescatter"))
    options = op, process_set, prescale_factor, postscale_factor
    parts = synchronize(operations.grouped_reducescatter_async(small, name, *options))

    def adjoint(gradients: Tensors) -> Tensors:
        _require_linear(op)
        factor = prescale_factor * postscale_factor * (len(process_set.ranks) if op == Sum else 1)
        return [whole * factor for whole in grouped_allgather(gradients, None, process_set)]

    return decompress_all(compression, _tied(small, parts, adjoint), contexts)


def reducescatter(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return grouped_reducescatter([tensor], *args, **kwargs)[0]


def broadcast(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    copy = synchronize(operations.broadcast_async(tensor, root_rank, name, process_set))

    def adjoint(gradients: Tensors) -> Tensors:
        return [allreduce(gradients[0], process_set=process_set) * (rank() == root_rank)]

    return _tied([tensor], [copy], adjoint)[0]


def alltoall(
    tensor: torch.Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """With `splits`, it returns the received splits too."""
    require_dense(tensor, "alltoall")
    given = [] if splits is None else splits  # ranks may have unlike numbers of rows even so
    output, received = synchronize(operations.alltoall_async(tensor, given, name, process_set))

    def adjoint(gradients: Tensors) -> Tensors:
        return [alltoall(gradients[0], received, None, process_set)[0]]

    (output,) = _tied([tensor], [output], adjoint)
    return output if splits is None else (output, received)
