"""The asynchronous and the in-place collectives, with Horovod's signatures.

A name that ends in `_` works in place. An `_async` call returns a handle for `synchronize`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ddp.comm.ops import all_to_all, collectives
from ddp.comm.paths.tensors import require_dense
from ddp.comm.paths.transfers import type_name
from ddp.horovod import reduction
from ddp.horovod.errors import BadValue, Unsupported
from ddp.horovod.handles import handle_for, synchronize
from ddp.horovod.negotiation import Negotiator
from ddp.horovod.process_sets import ProcessSet, global_process_set, negotiator_of
from ddp.horovod.reduction import NAMES, Adasum, Average, chosen_op
from ddp.horovod.terms import JOIN, JoinedReply, Terms
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.frames import users_lines
from ddp_watchdog.recorders.torch_distributed import gpu

Splits = torch.Tensor | Sequence[int] | None
Tensors = list[torch.Tensor]
# Every call works on a list of tensors. This turns the list of results into what the program gets.
Unwrap = Callable[[Tensors], Any]


def _only(results: Tensors) -> torch.Tensor:
    return results[0]


def listed(tensors: Iterable[torch.Tensor], op: str) -> Tensors:
    """Check the tensors of a grouped call, and return them as a list."""
    if isinstance(tensors, torch.Tensor) or not isinstance(tensors, Iterable):
        raise UsageError(f"grouped_{op} got a {type(tensors).__name__}.\nGive a list of tensors.")
    found = list(tensors)
    if not found:
        raise UsageError(f"grouped_{op} got an empty list.\nGive it at least one tensor.")
    for tensor in found:
        require_dense(tensor, op)
    return found


def _describe(tensor: torch.Tensor, op: str, any_rows: bool = False) -> str:
    """Give the dtype and shape that ranks must agree on, or refuse what `op` cannot take."""
    require_dense(tensor, op)
    if op in ("alltoall", "reducescatter") and not tensor.ndim:
        raise UsageError(f"{op} got a tensor with no dimensions.\nGive it one: .unsqueeze(0).")
    shape = f"rows of shape {list(tensor.shape[1:])}" if any_rows else list(tensor.shape)
    return f"{type_name(tensor.dtype)} {shape}"


def _as_arguments(descriptions: list[str]) -> list[str]:
    """Turn the descriptions of a call's tensors into its `Terms.arguments`."""
    if len(descriptions) == 1:
        return [f"({descriptions[0]})"]
    each = [f"(tensor {index}: {text})" for index, text in enumerate(descriptions)]
    return [f"({len(descriptions)} tensors)", *each]


def _copy(tensor: torch.Tensor, op: str) -> torch.Tensor:
    require_dense(tensor, op)
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _copies(tensors: Iterable[torch.Tensor], op: str) -> Tensors:
    return [_copy(tensor, op) for tensor in listed(tensors, op)]


def _first_on_gpu(tensors: Tensors) -> torch.Tensor | None:
    return next((tensor for tensor in tensors if gpu.holds(tensor)), None)


def start_allreduce(
    negotiator: Negotiator,
    tensors: Tensors,
    *,
    name: str | None,
    op: int,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    unwrap: Unwrap = list,
) -> int:
    """Start to reduce the tensors in place, and return a handle."""
    arguments = _as_arguments([f"{NAMES[op]} of {_describe(t, 'allreduce')}" for t in tensors])
    for tensor in tensors:
        reduction.require_reducible(op, tensor.dtype)
    label = negotiator.name_for("allreduce", name)
    values = [tensor.data for tensor in tensors]
    site = users_lines() if name is None else ()

    def job() -> Any:
        reduction.scale(values, prescale_factor)
        reduction.allreduce(negotiator.group, values, op, label, site)
        reduction.scale(values, postscale_factor)
        return unwrap(tensors)

    sizes = [(tensor.numel(), type_name(tensor.dtype)) for tensor in tensors]
    terms = Terms("allreduce", arguments, JoinedReply(label, op, sizes))
    return handle_for(negotiator, negotiator.submit(label, terms, job, _first_on_gpu(tensors)))


def allreduce_async_(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start to reduce the tensor over the ranks, in place. The default op is Average."""
    return start_allreduce(
        negotiator_of(process_set),
        [tensor],
        name=name,
        op=chosen_op(average, op),
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        unwrap=_only,
    )


def allreduce_async(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start to reduce a copy of the tensor over the ranks."""
    return allreduce_async_(
        _copy(tensor, "allreduce"),
        average=average,
        name=name,
        op=op,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        process_set=process_set,
    )


def allreduce_(
    tensor: torch.Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Reduce the tensor over the ranks in place, and return it."""
    handle = allreduce_async_(
        tensor,
        average=average,
        name=name,
        op=op,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        process_set=process_set,
    )
    synchronize(handle)
    return tensor


def grouped_allreduce_async_(
    tensors: Iterable[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start to reduce several tensors in place, as one call."""
    return start_allreduce(
        negotiator_of(process_set),
        listed(tensors, "allreduce"),
        name=name,
        op=chosen_op(average, op),
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
    )


def grouped_allreduce_async(
    tensors: Iterable[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start to reduce copies of several tensors, as one call."""
    return grouped_allreduce_async_(
        _copies(tensors, "allreduce"),
        average=average,
        name=name,
        op=op,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        process_set=process_set,
    )


def grouped_allreduce_(
    tensors: Iterable[torch.Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensors:
    """Reduce several tensors in place, as one call, and return them."""
    handle = grouped_allreduce_async_(
        tensors,
        average=average,
        name=name,
        op=op,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        process_set=process_set,
    )
    reduced: Tensors = synchronize(handle)
    return reduced


def place_of_root(negotiator: Negotiator, root_rank: int, op: str) -> int:
    """Convert `root_rank`, which is always a rank of the job, to its place in the process set."""
    members = negotiator.group.members
    if isinstance(members, range):  # the global set
        collectives.require_root(negotiator.group, root_rank, op)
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
    """Start to overwrite the tensor with that of `root_rank`."""
    negotiator = negotiator_of(process_set)
    terms = Terms("bcast", f"({_describe(tensor, 'broadcast')} from rank {root_rank})")
    root = place_of_root(negotiator, root_rank, "broadcast")
    label = negotiator.name_for("broadcast", name)

    def job() -> torch.Tensor:
        collectives.broadcast(negotiator.group, tensor.data, root, label)
        return tensor

    return handle_for(negotiator, negotiator.submit(label, terms, job, tensor))


def broadcast_async(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start to give every rank a copy of the tensor of `root_rank`."""
    return broadcast_async_(_copy(tensor, "broadcast"), root_rank, name, process_set)


def broadcast_(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Overwrite the tensor with that of `root_rank`, and return it."""
    synchronize(broadcast_async_(tensor, root_rank, name, process_set))
    return tensor


def _start_allgather(
    negotiator: Negotiator, copies: Tensors, name: str | None, unwrap: Unwrap
) -> int:
    parts = [torch.atleast_1d(copy) for copy in copies]
    descriptions = [_describe(rows, "allgather", any_rows=True) for rows in parts]
    terms = Terms("allgather", _as_arguments(descriptions))
    label = negotiator.name_for("allgather", name)

    def job() -> Any:
        return unwrap([collectives.concatenate(negotiator.group, rows, label) for rows in parts])

    return handle_for(negotiator, negotiator.submit(label, terms, job, _first_on_gpu(parts)))


def allgather_async(
    tensor: torch.Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start to join all ranks' tensors along the first dimension, whose length may differ."""
    return _start_allgather(negotiator_of(process_set), [_copy(tensor, "allgather")], name, _only)


def grouped_allgather_async(
    tensors: Iterable[torch.Tensor],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start an allgather of each of several tensors, as one call."""
    return _start_allgather(negotiator_of(process_set), _copies(tensors, "allgather"), name, list)


def _start_reducescatter(
    negotiator: Negotiator,
    copies: Tensors,
    *,
    name: str | None,
    op: int,
    prescale_factor: float,
    postscale_factor: float,
    unwrap: Unwrap = list,
) -> int:
    op = chosen_op(None, op)
    if op == Adasum:
        raise Unsupported("reducescatter with Adasum", "Use hvd.allreduce, or another op.")
    descriptions = [f"{NAMES[op]} of {_describe(rows, 'reducescatter')}" for rows in copies]
    for rows in copies:
        reduction.require_reducible(op, rows.dtype)
    label = negotiator.name_for("reducescatter", name)

    def job() -> Any:
        reduction.scale(copies, prescale_factor)
        results = [reduction.reducescatter(negotiator.group, rows, op, label) for rows in copies]
        reduction.scale(results, postscale_factor)
        return unwrap(results)

    terms = Terms("reduce_scatter", _as_arguments(descriptions))
    return handle_for(negotiator, negotiator.submit(label, terms, job, _first_on_gpu(copies)))


def reducescatter_async(
    tensor: torch.Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Start to reduce the tensor over the ranks. Each rank gets its share of the rows."""
    copies = [_copy(tensor, "reducescatter")]
    return _start_reducescatter(
        negotiator_of(process_set),
        copies,
        name=name,
        op=op,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        unwrap=_only,
    )


def grouped_reducescatter_async(
    tensors: Iterable[torch.Tensor],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Start a reducescatter of each of several tensors, as one call."""
    copies = _copies(tensors, "reducescatter")
    return _start_reducescatter(
        negotiator_of(process_set),
        copies,
        name=name,
        op=op,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
    )


def alltoall_async(
    tensor: torch.Tensor,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start to send `splits[r]` rows to each rank r, or equal shares if there are no `splits`."""
    negotiator = negotiator_of(process_set)
    group = negotiator.group
    rows = _copy(tensor, "alltoall")
    terms = Terms("alltoall", f"({_describe(rows, 'alltoall', any_rows=True)})")
    sent = all_to_all.row_counts(group, rows, [] if splits is None else list(map(int, splits)))
    label = negotiator.name_for("alltoall", name)

    def job() -> Any:
        # First the ranks tell each other how many rows to expect.
        counts = torch.tensor(sent, dtype=torch.int32, device="cpu")
        received = torch.empty_like(counts)
        all_to_all.alltoall_rows(group, received, counts, label=label)
        output = rows.new_empty(int(received.sum()), *rows.shape[1:])
        all_to_all.alltoall_rows(
            group, output, rows, received=received.tolist(), sent=sent, label=label
        )
        return output if splits is None else (output, received)

    return handle_for(negotiator, negotiator.submit(label, terms, job, rows))


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Wait until every rank of the set has called `barrier` or `join`."""
    terms = Terms("barrier", joined_reply=JoinedReply())
    negotiator_of(process_set).call("", terms, lambda: None)


def join(device: int = -1) -> int:
    """Supply zeros to the others' allreduces until all have joined. Returns the last to join."""
    return int(negotiator_of().call("", Terms(JOIN), lambda: None))
