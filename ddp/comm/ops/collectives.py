"""Checked collectives on tensors of any layout, other than the allreduce."""

import itertools

import torch

from ddp.comm.core.group import Group
from ddp.comm.paths import choice
from ddp.comm.paths.tensors import contents, for_path, write_back
from ddp_watchdog.model.errors import UsageError


def broadcast(group: Group, tensor: torch.Tensor, root: int, label: str) -> None:
    values = for_path(group, tensor, "broadcast")
    require_root(group, root, "broadcast")
    arguments = f"({contents(values)} from rank {root})"
    call = group.call(
        "bcast", label, arguments, values.nbytes, wants_library=choice.wants_library(group, values)
    )
    with call as library_wanted, choice.path_for_call(group, library_wanted, values.device) as path:
        values = path.take(values)
        path.broadcast(values, root)
    write_back(tensor, values)


def allgather(group: Group, tensor: torch.Tensor, label: str) -> torch.Tensor:
    """Return every rank's tensor, stacked along a new first dimension."""
    values = for_path(group, tensor, "allgather")
    rows = values.new_empty(group.size, *values.shape)
    allgather_into(group, rows, values, label)
    return rows.to(tensor.device)


def allgather_into(group: Group, output: torch.Tensor, tensor: torch.Tensor, label: str) -> None:
    """Fill `output`, of any shape, with all ranks' values. `tensor` may be a part of it."""
    values = for_path(group, tensor, "allgather")
    whole = for_path(group, output, "allgather")
    count = values.numel()
    if (whole.numel(), whole.dtype) != (group.size * count, values.dtype):
        raise UsageError(
            f"allgather cannot put {contents(values)} from each of {group.size} ranks into "
            f"{contents(whole)}.\nGive an output of that dtype, with room for exactly those."
        )
    bounds = [rank * count for rank in range(group.size + 1)]
    arguments = f"({contents(values)})"
    wants_library = choice.wants_library(group, whole)
    call = group.call("allgather", label, arguments, values.nbytes, wants_library=wants_library)
    with call as library_wanted, choice.path_for_call(group, library_wanted, whole.device) as path:
        whole = path.take(whole)
        whole.view(group.size, count)[group.rank] = values.view(-1)
        path.allgather(whole.view(-1), bounds)
    write_back(output, whole)


def concatenate(group: Group, rows: torch.Tensor, label: str) -> torch.Tensor:
    """Return every rank's rows, in rank order. The ranks may have different numbers of them."""
    values = for_path(group, rows, "allgather")
    counts = allgather(group, torch.tensor(len(rows), device="cpu"), label).tolist()
    bounds = [0, *itertools.accumulate(counts)]
    whole = values.new_empty(bounds[-1], *rows.shape[1:])
    whole[bounds[group.rank] : bounds[group.rank + 1]] = values
    width = rows.shape[1:].numel()
    allgather_slices(group, whole.view(-1), [bound * width for bound in bounds], label)
    return whole.to(rows.device)


def allgather_slices(group: Group, flat: torch.Tensor, bounds: list[int], label: str) -> None:
    """Give every rank all of `flat`, in place. Rank r supplies `bounds[r]:bounds[r + 1]`."""
    values = for_path(group, flat, "allgatherv")
    arguments = f"({contents(flat)})"
    wants_library = choice.wants_library(group, values)
    call = group.call("allgatherv", label, arguments, flat.nbytes, wants_library=wants_library)
    with call as library_wanted, choice.path_for_call(group, library_wanted, values.device) as path:
        values = path.take(values)
        path.allgather(values, bounds)
    write_back(flat, values)


def sum_sparse(group: Group, tensor: torch.Tensor, label: str) -> torch.Tensor:
    """Return the sum of the ranks' sparse tensors, by gathering all their entries."""
    tensor = tensor.detach().coalesce()
    indices = concatenate(group, tensor.indices().t(), label).t()
    values = concatenate(group, tensor.values(), label)
    return torch.sparse_coo_tensor(
        indices, values, tensor.shape, device=tensor.device, check_invariants=False
    ).coalesce()


def require_root(group: Group, root: int, op: str) -> None:
    if root not in range(group.size):
        raise UsageError(f"{op} got root={root}.\nGive a rank from 0 to {group.size - 1}.")
