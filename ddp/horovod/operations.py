"""The asynchronous and in-place collectives."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from ddp.comm import all_to_all, collectives
from ddp.comm.transfers import type_name
from ddp.horovod.basics import Unsupported, global_process_set, negotiator
from ddp.horovod.negotiation import JOIN, Request
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.frames import users_lines

Average, Sum, Adasum, Min, Max, Product = range(6)
_OPERATORS = {Average: "mean", Sum: "sum", Min: "min", Max: "max", Product: "prod"}

Splits = torch.Tensor | Sequence[int] | None

_handles: dict[int, Request] = {}
_numbers = itertools.count(1)


def _handle(request: Request) -> int:
    _handles[number := next(_numbers)] = request
    return number


def _request(handle: int) -> Request:
    if handle not in _handles:
        raise UsageError(f"Handle {handle!r} is unknown.\nSynchronize each handle only once.")
    return _handles[handle]


def synchronize(handle: int) -> Any:
    request = _request(handle)
    del _handles[handle]
    return negotiator().wait(request)


def poll(handle: int) -> bool:
    return negotiator().poll(_request(handle))


def chosen_op(average: bool | None, op: int | None) -> int:
    if average is not None and op is not None:
        raise UsageError("allreduce got both average and op.\nGive op alone.")
    op = (Sum if average is not None and not average else Average) if op is None else op
    if op not in _OPERATORS:
        raise Unsupported("op=Adasum" if op == Adasum else f"op={op!r}", "Use hvd.Average.")
    return op


def _form(tensor: torch.Tensor, op: str, any_rows: bool = False) -> str:
    """What the ranks must agree on. It also refuses what cannot be sent."""
    collectives.require_dense(tensor, op)
    if any_rows and not tensor.ndim:
        raise UsageError(f"{op} got a tensor with no dimensions.\nGive it one: .unsqueeze(0).")
    shape = f"rows of shape {list(tensor.shape[1:])}" if any_rows else list(tensor.shape)
    return f"{type_name(tensor.dtype)} {shape}"


def _copy(tensor: torch.Tensor, op: str) -> torch.Tensor:
    collectives.require_dense(tensor, op)
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def allreduce_async_(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: object = global_process_set,
) -> int:
    talks, wanted = negotiator(process_set), _OPERATORS[chosen_op(average, op)]
    agreed = f"({wanted} of {_form(tensor, 'allreduce')})"
    whole = not (tensor.is_floating_point() or tensor.is_complex())
    operator = "sum" if whole and wanted == "mean" else wanted
    collectives.describe_reduction(operator, tensor.dtype, tensor.numel())
    label, values = talks.name_for("allreduce", name), tensor.data
    site = users_lines() if name is None else ()

    def job() -> torch.Tensor:
        if prescale_factor != 1:
            values.copy_(values * prescale_factor)
        collectives.allreduce(talks.group, values, operator, label, site)
        if operator != wanted:
            values.floor_divide_(talks.group.size)
        if postscale_factor != 1:
            values.copy_(values * postscale_factor)
        return tensor

    recipe = [label, operator, tensor.numel(), type_name(tensor.dtype)]
    return _handle(talks.submit(label, ["allreduce", agreed, recipe], job, tensor))


def allreduce_async(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> int:
    return allreduce_async_(_copy(tensor, "allreduce"), *args, **kwargs)


def allreduce_(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return synchronize(allreduce_async_(tensor, *args, **kwargs))


def broadcast_async_(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: object = global_process_set,
) -> int:
    talks = negotiator(process_set)
    agreed = f"({_form(tensor, 'broadcast')} from rank {root_rank})"
    collectives.require_root(talks.group, root_rank, "broadcast")
    label = talks.name_for("broadcast", name)

    def job() -> torch.Tensor:
        collectives.broadcast(talks.group, tensor.data, root_rank, label)
        return tensor

    return _handle(talks.submit(label, ["bcast", agreed, None], job, tensor))


def broadcast_async(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> int:
    return broadcast_async_(_copy(tensor, "broadcast"), *args, **kwargs)


def broadcast_(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return synchronize(broadcast_async_(tensor, *args, **kwargs))


def allgather_async(
    tensor: torch.Tensor, name: str | None = None, process_set: object = global_process_set
) -> int:
    talks, rows = negotiator(process_set), torch.atleast_1d(_copy(tensor, "allgather"))
    terms = ["allgather", f"({_form(rows, 'allgather', any_rows=True)})", None]
    label = talks.name_for("allgather", name)

    def job() -> torch.Tensor:
        return collectives.concatenate(talks.group, rows, label)

    return _handle(talks.submit(label, terms, job, rows))


def alltoall_async(
    tensor: torch.Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: object = global_process_set,
) -> int:
    talks, rows = negotiator(process_set), _copy(tensor, "alltoall")
    terms, group = ["alltoall", f"({_form(rows, 'alltoall', any_rows=True)})", None], talks.group
    sent = all_to_all.row_counts(group, rows, [] if splits is None else list(map(int, splits)))
    label = talks.name_for("alltoall", name)

    def job() -> Any:
        received = torch.empty(group.size, dtype=torch.int32)
        all_to_all.alltoall_rows(
            group, received, torch.tensor(sent, dtype=torch.int32), label=label
        )
        output = rows.new_empty(int(received.sum()), *rows.shape[1:])
        all_to_all.alltoall_rows(group, output, rows, received.tolist(), sent, label)
        return output if splits is None else (output, received)

    return _handle(talks.submit(label, terms, job, rows))


def barrier(process_set: object = global_process_set) -> None:
    talks = negotiator(process_set)
    talks.wait(talks.submit("", ["barrier", "", [""]], lambda: None))


def join(device: int = -1) -> int:
    """Supply zeros to the others' allreduces until all have joined. Returns the last to join."""
    talks = negotiator()
    return int(talks.wait(talks.submit("", [JOIN, "", None], lambda: None)))
