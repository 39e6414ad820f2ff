"""Checked collectives on tensors of any layout."""

import functools
import itertools

import torch

from ddp.comm import gpus, paths, transfers
from ddp.comm.group import Group
from ddp.comm.staging import staging_for
from ddp.comm.transfers import type_name
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.frames import Site


def allreduce(group: Group, tensor: torch.Tensor, op: str, label: str, site: Site = ()) -> None:
    values = for_path(group, tensor, "allreduce")
    size, arguments = values.nbytes, describe_reduction(op, values.dtype, values.numel())
    window = staging_for(group, ("allreduce", label, arguments, size))
    vote = paths.vote(group, values)
    with group.call("allreduce", label, arguments, size, None, site, vote) as voted:
        if voted:
            path = paths.elected(group, voted, values.device)
            path.allreduce(values := path.take(values), op)
        else:
            (window or group.path).allreduce(values, op)
    write_back(tensor, values)


@functools.lru_cache(maxsize=1024)
def describe_reduction(op: str, dtype: torch.dtype, count: int) -> str:
    """Also refuses one that cannot be done."""
    if op not in transfers.OPERATORS:
        raise UsageError(f"allreduce has no op {op!r}.\nUse one of {list(transfers.OPERATORS)}.")
    inexact, bitwise = dtype.is_floating_point or dtype.is_complex, op in ("and", "or", "xor")
    if (
        dtype not in transfers.REDUCIBLE
        or (op == "mean" and not inexact)
        or (bitwise and inexact)
        or (op in ("min", "max") and dtype.is_complex)
    ):
        raise UsageError(
            f"allreduce cannot take the {op} of {type_name(dtype)} values.\n"
            f"Convert the tensor to {'int32 or int64' if bitwise else 'float32 or float64'}."
        )
    return f"({op} of {count:,} {type_name(dtype)})"


def broadcast(group: Group, tensor: torch.Tensor, root: int, label: str) -> None:
    values = for_path(group, tensor, "broadcast")
    require_root(group, root, "broadcast")
    arguments, vote = f"({contents(values)} from rank {root})", paths.vote(group, values)
    with group.call("bcast", label, arguments, values.nbytes, vote=vote) as voted:
        path = paths.elected(group, voted, values.device)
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
    arguments, vote = f"({contents(values)})", paths.vote(group, whole)
    with group.call("allgather", label, arguments, values.nbytes, vote=vote) as voted:
        path = paths.elected(group, voted, whole.device)
        (whole := path.take(whole)).view(group.size, count)[group.rank] = values.view(-1)
        path.allgather(whole.view(-1), bounds)
    write_back(output, whole)


def concatenate(group: Group, rows: torch.Tensor, label: str) -> torch.Tensor:
    """Every rank's rows, in rank order. Their numbers may differ."""
    values = for_path(group, rows, "allgather")
    counts = allgather(group, torch.tensor(len(rows)), label).tolist()
    bounds = [0, *itertools.accumulate(counts)]
    whole = values.new_empty(bounds[-1], *rows.shape[1:])
    whole[bounds[group.rank] : bounds[group.rank + 1]] = values
    width = rows.shape[1:].numel()
    allgather_slices(group, whole.view(-1), [bound * width for bound in bounds], label)
    return whole.to(rows.device)


def allgather_slices(group: Group, flat: torch.Tensor, bounds: list[int], label: str) -> None:
    """In place. Rank r holds `bounds[r]:bounds[r + 1]`."""
    values = for_path(group, flat, "allgatherv")
    vote = paths.vote(group, values)
    with group.call("allgatherv", label, f"({contents(flat)})", flat.nbytes, vote=vote) as voted:
        path = paths.elected(group, voted, values.device)
        path.allgather(values := path.take(values), bounds)
    write_back(flat, values)


def sum_sparse(group: Group, tensor: torch.Tensor, label: str) -> torch.Tensor:
    tensor = tensor.detach().coalesce()
    indices = concatenate(group, tensor.indices().t(), label).t()
    values = concatenate(group, tensor.values(), label)
    return torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=False).coalesce()


def require_root(group: Group, root: int, op: str) -> None:
    if root not in range(group.size):
        raise UsageError(f"{op} got root={root}.\nGive a rank from 0 to {group.size - 1}.")


def require_dense(tensor: torch.Tensor, op: str) -> None:
    if type(tensor) is not torch.Tensor:
        if not isinstance(tensor, torch.Tensor):
            raise UsageError(f"{op} got a {type(tensor).__name__}.\nWrap it: torch.tensor(...).")
        if hasattr(tensor, "__tensor_flatten__"):
            raise UsageError(
                f"{op} got a {type(tensor).__name__}, which has no memory of its own.\n"
                "Give the plain tensor inside it, such as .to_local()."
            )
    if not (tensor.is_cpu or tensor.is_cuda) or tensor.layout is not torch.strided:
        raise UsageError(
            f"{op} got a {tensor.layout} tensor on {tensor.device}.\n"
            "It takes dense tensors on the CPU or on CUDA: use .cpu() or .to_dense()."
        )


def _plain(tensor: torch.Tensor, op: str) -> torch.Tensor:
    require_dense(tensor, op)
    if tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        return tensor.detach().resolve_conj().resolve_neg()
    return tensor


def for_mpi(tensor: torch.Tensor, op: str) -> torch.Tensor:
    """The values where MPI can read them, in logical order, whatever the memory format."""
    return gpus.readable_by_mpi(_plain(tensor, op))


def for_path(group: Group, tensor: torch.Tensor, op: str) -> torch.Tensor:
    """The same, but left on their GPU if NCCL may carry them. Call it before the roll call."""
    tensor = _plain(tensor, op)
    stays = not tensor.is_cuda or paths.may_use_nccl(group)
    return tensor.contiguous() if stays else gpus.readable_by_mpi(tensor)


def contents(tensor: torch.Tensor) -> str:
    return f"{tensor.numel():,} {type_name(tensor.dtype)}"


def write_back(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """`values` came from `for_mpi` or `for_path`."""
    if values is not tensor and values.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(values)
