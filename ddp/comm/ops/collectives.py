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
    arguments, vote = f"({contents(values)} from rank {root})", choice.wants_library(group, values)
    with group.call("bcast", label, arguments, values.nbytes, vote=vote) as voted:
        path = choice.path_for_call(group, voted, values.device)
        path.broadcast(values := path.take(values), root)
    write_back(tensor, values)


def allgather(group: Group, tensor: torch.Tensor, label: str) -> torch.Tensor:
    values = for_path(group, tensor, "allgather")
    rows = values.new_empty(group.size, *values.shape)
    allgather_into(group, rows, values, label)
    return rows.to(tensor.device)


def allgather_into(group: Group, output: torch.Tensor, tensor: torch.Tensor, label: str) -> None:
    """`output` has any shape that holds all ranks' values. `tensor` may be a part of it."""
    values, whole = for_path(group, tensor, "allgather"), for_path(group, output, "allgather")
    count = values.numel()
    if (whole.numel(), whole.dtype) != (group.size * count, values.dtype):
        raise UsageError(
            f"allgather cannot put {contents(values)} from each of {group.size} ranks into "
            f"{contents(whole)}.\nGive an output of that dtype, with room for exactly those."
        )
    bounds = [rank * count for rank in range(group.size + 1)]
    arguments, vote = f"({contents(values)})", choice.wants_library(group, whole)
    with group.call("allgather", label, arguments, values.nbytes, vote=vote) as voted:
        path = choice.path_for_call(group, voted, whole.device)
        (whole := path.take(whole)).view(group.size, count)[group.rank] = values.view(-1)
        path.allgather(whole.view(-1), bounds)
    write_back(output, whole)


def concatenate(group: Group, rows: torch.Tensor, label: str) -> torch.Tensor:
    """Every rank's rows, in rank order. Their numbers may differ."""
    values = for_path(group, rows, "allgather")
    counts = allgather(group, torch.tensor(len(rows), device="cpu"), label).tolist()
    bounds = [0, *itertools.accumulate(counts)]
    whole = values.new_empty(bounds[-1], *rows.shape[1:])
    whole[bounds[group.rank] : bounds[group.rank + 1]] = values
    width = rows.shape[1:].numel()
    allgather_slices(group, whole.view(-1), [bound * width for bound in bounds], label)
    return whole.to(rows.device)


def allgather_slices(group: Group, flat: torch.Tensor, bounds: list[int], label: str) -> None:
    """In place. Rank r holds `bounds[r]:bounds[r + 1]`."""
    values = for_path(group, flat, "allgatherv")
    vote = choice.wants_library(group, values)
    with group.call("allgatherv", label, f"({contents(flat)})", flat.nbytes, vote=vote) as voted:
        path = choice.path_for_call(group, voted, values.device)
        path.allgather(values := path.take(values), bounds)
    write_back(flat, values)


def sum_sparse(group: Group, tensor: torch.Tensor, label: str) -> torch.Tensor:
    tensor = tensor.detach().coalesce()
    indices = concatenate(group, tensor.indices().t(), label).t()
    values = concatenate(group, tensor.values(), label)
    return torch.sparse_coo_tensor(
        indices, values, tensor.shape, device=tensor.device, check_invariants=False
    ).coalesce()


def require_root(group: Group, root: int, op: str) -> None:
    if root not in range(group.size):
        raise UsageError(f"{op} got root={root}.\nGive a rank from 0 to {group.size - 1}.")
