"""The asynchronous and in-place collectives. A call on one tensor is a group of one."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ddp.comm.ops import all_to_all, collectives
from ddp.comm.paths.tensors import require_dense
from ddp.comm.paths.transfers import type_name
from ddp.horovod import reduction
from ddp.horovod.errors import BadValue, Unsupported
from ddp.horovod.handles import handle_for, synchronize
from ddp.horovod.negotiation import JOIN, Negotiator
from ddp.horovod.process_sets import ProcessSet, global_process_set, negotiator
from ddp.horovod.reduction import NAMES, Adasum, Average, chosen_op
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.frames import users_lines

Splits = torch.Tensor | Sequence[int] | None
Tensors = list[torch.Tensor]
Scales = tuple[float, float]  # before the reduction, and after it
Pick = Callable[[Tensors], Any]  # what the program gets of the results


def _only(results: Tensors) -> torch.Tensor:
    return results[0]


def listed(tensors: Iterable[torch.Tensor], op: str) -> Tensors:
    if isinstance(tensors, torch.Tensor) or not isinstance(tensors, Iterable):
        raise UsageError(f"grouped_{op} got a {type(tensors).__name__}.\nGive a list of tensors.")
    if not (found := list(tensors)):
        raise UsageError(f"grouped_{op} got an empty list.\nGive it at least one tensor.")
    for tensor in found:
        require_dense(tensor, op)
    return found


def _form(tensor: torch.Tensor, op: str, any_rows: bool = False) -> str:
    """What the ranks must agree on. It also refuses what cannot be sent."""
    require_dense(tensor, op)
    if op in ("alltoall", "reducescatter") and not tensor.ndim:
        raise UsageError(f"{op} got a tensor with no dimensions.\nGive it one: .unsqueeze(0).")
    shape = f"rows of shape {list(tensor.shape[1:])}" if any_rows else list(tensor.shape)
    return f"{type_name(tensor.dtype)} {shape}"


def _agreed(forms: list[str]) -> list[str]:
    if len(forms) == 1:
        return [f"({forms[0]})"]
    return [f"({len(forms)} tensors)", *(f"(tensor {n}: {form})" for n, form in enumerate(forms))]


def _copy(tensor: torch.Tensor, op: str) -> torch.Tensor:
    require_dense(tensor, op)
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _copies(tensors: Iterable[torch.Tensor], op: str) -> Tensors:
    return [_copy(tensor, op) for tensor in listed(tensors, op)]


def _on_a_gpu(tensors: Tensors) -> torch.Tensor | None:
    return next((tensor for tensor in tensors if tensor.is_cuda), None)


def start_allreduce(
    talks: Negotiator,
    tensors: Tensors,
    name: str | None,
    op: int,
    scales: Scales = (1, 1),
    pick: Pick = list,
) -> int:
    """In place."""
    agreed = _agreed([f"{NAMES[op]} of {_form(tensor, 'allreduce')}" for tensor in tensors])
    for tensor in tensors:
        reduction.require_reducible(op, tensor.dtype)
    label, values = talks.name_for("allreduce", name), [tensor.data for tensor in tensors]
    site = users_lines() if name is None else ()

    def job() -> Any:
        reduction.scale(values, scales[0])
        reduction.allreduce(talks.group, values, op, label, site)
        reduction.scale(values, scales[1])
        return pick(tensors)

    recipe = [label, op, [[tensor.numel(), type_name(tensor.dtype)] for tensor in tensors]]
    terms = ["allreduce", agreed, recipe]
    return handle_for(talks, talks.submit(label, terms, job, _on_a_gpu(tensors)))


def allreduce_async_(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    talks, scales = negotiator(process_set), (prescale_factor, postscale_factor)
    return start_allreduce(talks, [tensor], name, chosen_op(average, op), scales, _only)


def allreduce_async(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> int:
    return allreduce_async_(_copy(tensor, "allreduce"), *args, **kwargs)


def allreduce_(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return synchronize(allreduce_async_(tensor, *args, **kwargs))


def grouped_allreduce_async_(
    tensors: Iterable[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    talks, scales = negotiator(process_set), (prescale_factor, postscale_factor)
    return start_allreduce(
        talks, listed(tensors, "allreduce"), name, chosen_op(average, op), scales
    )


def grouped_allreduce_async(tensors: Iterable[torch.Tensor], *args: Any, **kwargs: Any) -> int:
    return grouped_allreduce_async_(_copies(tensors, "allreduce"), *args, **kwargs)


def grouped_allreduce_(tensors: Iterable[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    return synchronize(grouped_allreduce_async_(tensors, *args, **kwargs))


def place_of_root(talks: Negotiator, root_rank: int, op: str) -> int:
    """A root is given by its rank in the job, also inside a process set."""
    members = talks.group.members
    if isinstance(members, range):
        collectives.require_root(talks.group, root_rank, op)
    elif root_rank not in members:
        raise BadValue(
            f"{op} got root_rank={root_rank}, which is not in its process set.\n"
            f"Give one of {list(members)}: the root's rank in the job, not its place in the set."
        )
    return members.index(root_rank)


def broadcast_async_(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    talks = negotiator(process_set)
    agreed = f"({_form(tensor, 'broadcast')} from rank {root_rank})"
    root = place_of_root(talks, root_rank, "broadcast")
    label = talks.name_for("broadcast", name)

    def job() -> torch.Tensor:
        collectives.broadcast(talks.group, tensor.data, root, label)
        return tensor

    return handle_for(talks, talks.submit(label, ["bcast", agreed, None], job, tensor))


def broadcast_async(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> int:
    return broadcast_async_(_copy(tensor, "broadcast"), *args, **kwargs)


def broadcast_(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return synchronize(broadcast_async_(tensor, *args, **kwargs))


def _start_allgather(talks: Negotiator, copies: Tensors, name: str | None, pick: Pick) -> int:
    parts = [torch.atleast_1d(copy) for copy in copies]
    terms = ["allgather", _agreed([_form(rows, "allgather", True) for rows in parts]), None]
    label = talks.name_for("allgather", name)

    def job() -> Any:
        return pick([collectives.concatenate(talks.group, rows, label) for rows in parts])

    return handle_for(talks, talks.submit(label, terms, job, _on_a_gpu(parts)))


def allgather_async(
    tensor: torch.Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return _start_allgather(negotiator(process_set), [_copy(tensor, "allgather")], name, _only)


def grouped_allgather_async(
    tensors: Iterable[torch.Tensor],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    return _start_allgather(negotiator(process_set), _copies(tensors, "allgather"), name, list)


def _start_reducescatter(
    talks: Negotiator, copies: Tensors, name: str | None, op: int, scales: Scales, pick: Pick
) -> int:
    if (op := chosen_op(None, op)) == Adasum:
        raise Unsupported("reducescatter with Adasum", "Use hvd.allreduce, or another op.")
    agreed = _agreed([f"{NAMES[op]} of {_form(rows, 'reducescatter')}" for rows in copies])
    for rows in copies:
        reduction.require_reducible(op, rows.dtype)
    label = talks.name_for("reducescatter", name)

    def job() -> Any:
        reduction.scale(copies, scales[0])
        results = [reduction.reducescatter(talks.group, rows, op, label) for rows in copies]
        reduction.scale(results, scales[1])
        return pick(results)

    terms = ["reduce_scatter", agreed, None]
    return handle_for(talks, talks.submit(label, terms, job, _on_a_gpu(copies)))


def reducescatter_async(
    tensor: torch.Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    copies, scales = [_copy(tensor, "reducescatter")], (prescale_factor, postscale_factor)
    return _start_reducescatter(negotiator(process_set), copies, name, op, scales, _only)


def grouped_reducescatter_async(
    tensors: Iterable[torch.Tensor],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    copies, scales = _copies(tensors, "reducescatter"), (prescale_factor, postscale_factor)
    return _start_reducescatter(negotiator(process_set), copies, name, op, scales, list)


def alltoall_async(
    tensor: torch.Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    talks, rows = negotiator(process_set), _copy(tensor, "alltoall")
    terms, group = ["alltoall", f"({_form(rows, 'alltoall', any_rows=True)})", None], talks.group
    sent = all_to_all.row_counts(group, rows, [] if splits is None else list(map(int, splits)))
    label = talks.name_for("alltoall", name)

    def job() -> Any:
        counts = torch.tensor(sent, dtype=torch.int32, device="cpu")
        all_to_all.alltoall_rows(group, received := torch.empty_like(counts), counts, label=label)
        output = rows.new_empty(int(received.sum()), *rows.shape[1:])
        all_to_all.alltoall_rows(group, output, rows, received.tolist(), sent, label)
        return output if splits is None else (output, received)

    return handle_for(talks, talks.submit(label, terms, job, rows))


def barrier(process_set: ProcessSet = global_process_set) -> None:
    negotiator(process_set).call("", ["barrier", "", [""]], lambda: None)


def join(device: int = -1) -> int:
    """Supply zeros to the others' allreduces until all have joined. Returns the last to join."""
    return int(negotiator().call("", [JOIN, "", None], lambda: None))
