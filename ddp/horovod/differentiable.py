"""The collectives that return new tensors. Their gradients are scaled as Horovod scales them."""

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


class _Collective(torch.autograd.Function):
    """Connects the finished results of a collective to its inputs, for autograd."""

    @staticmethod
    def forward(ctx: Any, results: Tensors, backward_pass: Any, *_: torch.Tensor) -> Any:
        ctx.backward_pass = backward_pass
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return None, None, *ctx.backward_pass(list(gradients))


def _with_gradients(
    tensors: Tensors, results: Tensors, backward_pass: Callable[[Tensors], Tensors]
) -> Tensors:
    """Return `results` such that `backward_pass` turns their gradients into those of `tensors`."""
    if not any(tensor.requires_grad for tensor in tensors):
        return results
    apply: Callable[..., Any] = _Collective.apply
    return list(apply(results, backward_pass, *tensors))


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
    """Return each of several tensors reduced over the ranks, in one call."""
    chosen = chosen_op(average, op)
    options: dict[str, Any] = {
        "op": chosen,
        "prescale_factor": prescale_factor,
        "postscale_factor": postscale_factor,
        "process_set": process_set,
    }
    compressed, contexts = compress_all(compression, listed(tensors, "allreduce"))
    results = synchronize(operations.grouped_allreduce_async(compressed, name=name, **options))

    def backward_pass(gradients: Tensors) -> Tensors:
        _require_linear(chosen)
        return grouped_allreduce(gradients, **options)

    return decompress_all(
        compression, _with_gradients(compressed, results, backward_pass), contexts
    )


def allreduce(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Return the tensor reduced over the ranks. The default op is Average."""
    (result,) = grouped_allreduce(
        [tensor],
        average=average,
        name=name,
        compression=compression,
        op=op,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        process_set=process_set,
    )
    return result


def grouped_allgather(
    tensors: Iterable[torch.Tensor],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensors:
    """Return the allgather of each of several tensors, in one call."""
    tensors = listed(tensors, "allgather")
    wholes = synchronize(operations.grouped_allgather_async(tensors, name, process_set))
    shapes = [tensor.shape for tensor in tensors]

    def backward_pass(gradients: Tensors) -> Tensors:
        my_rows = torch.tensor([[shape[0] if shape else 1 for shape in shapes]], device="cpu")
        counts = allgather(my_rows, process_set=process_set).t().tolist()  # by tensor and rank
        means = grouped_allreduce(gradients, process_set=process_set)
        place = process_set.rank()
        return [
            mean.split(rows)[place].reshape(shape)
            for mean, rows, shape in zip(means, counts, shapes, strict=True)
        ]

    return _with_gradients(tensors, wholes, backward_pass)


def allgather(
    tensor: torch.Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> torch.Tensor:
    """Return all ranks' tensors joined along the first dimension, whose length may differ."""
    (result,) = grouped_allgather([tensor], name, process_set)
    return result


def grouped_reducescatter(
    tensors: Iterable[torch.Tensor],
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensors:
    """Return the reducescatter of each of several tensors, in one call."""
    compressed, contexts = compress_all(compression, listed(tensors, "reducescatter"))
    handle = operations.grouped_reducescatter_async(
        compressed,
        name=name,
        op=op,
        process_set=process_set,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
    )
    parts = synchronize(handle)

    def backward_pass(gradients: Tensors) -> Tensors:
        _require_linear(op)
        factor = prescale_factor * postscale_factor
        if op == Sum:
            factor *= len(process_set.ranks)
        return [whole * factor for whole in grouped_allgather(gradients, process_set=process_set)]

    return decompress_all(compression, _with_gradients(compressed, parts, backward_pass), contexts)


def reducescatter(
    tensor: torch.Tensor,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> torch.Tensor:
    """Reduce the tensor over the ranks, and return this rank's share of its rows."""
    (result,) = grouped_reducescatter(
        [tensor],
        name=name,
        compression=compression,
        op=op,
        process_set=process_set,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
    )
    return result


def broadcast(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Return a copy of the tensor of `root_rank`."""
    copy = synchronize(operations.broadcast_async(tensor, root_rank, name, process_set))

    def backward_pass(gradients: Tensors) -> Tensors:
        mean = allreduce(gradients[0], process_set=process_set)
        return [mean if rank() == root_rank else mean * 0]

    return _with_gradients([tensor], [copy], backward_pass)[0]


def alltoall(
    tensor: torch.Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[r]` rows to each rank r, or equal shares, and return the rows received.

    With `splits`, it also returns how many rows came from each rank.
    """
    require_dense(tensor, "alltoall")
    # Empty splits mean equal shares too, but make the call return the received splits. Backward
    # needs those, since the ranks may have different numbers of rows.
    given = [] if splits is None else splits
    output, received = synchronize(operations.alltoall_async(tensor, given, name, process_set))

    def backward_pass(gradients: Tensors) -> Tensors:
        returned, _ = alltoall(gradients[0], splits=received, process_set=process_set)
        return [returned]

    (output,) = _with_gradients([tensor], [output], backward_pass)
    return output if splits is None else (output, received)
