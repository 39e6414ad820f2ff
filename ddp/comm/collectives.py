"""Checked collectives on tensors of any layout."""

import itertools

import torch

from ddp.comm import transfers
from ddp.comm.group import Group
from ddp.comm.transfers import type_name
from ddp_watchdog.errors import UsageError


def allreduce(group: Group, tensor: torch.Tensor, op: str, label: str) -> None:
    flat = _flat(tensor, "allreduce")
    if op not in transfers.OPERATORS:
        raise UsageError(f"allreduce has no op {op!r}.\nUse one of {list(transfers.OPERATORS)}.")
    if (
        flat.dtype not in transfers.REDUCIBLE
        or (op == "mean" and not (flat.is_floating_point() or flat.is_complex()))
        or (op in ("min", "max") and flat.is_complex())
    ):
        raise UsageError(
            f"allreduce cannot take the {op} of {type_name(flat.dtype)} values.\n"
            "Convert the tensor to float32 or float64."
        )
    with group.call("allreduce", label, f"({op} of {_contents(flat)})", flat.nbytes):
        transfers.allreduce(group.mpi, flat, op)
    _write_back(tensor, flat)


def broadcast(group: Group, tensor: torch.Tensor, root: int, label: str) -> None:
    flat = _flat(tensor, "broadcast")
    if root not in range(group.size):
        raise UsageError(f"broadcast got root={root}.\nGive a rank from 0 to {group.size - 1}.")
    with group.call("bcast", label, f"({_contents(flat)} from rank {root})", flat.nbytes):
        transfers.broadcast(group.mpi, flat, root)
    _write_back(tensor, flat)


def allgather(group: Group, tensor: torch.Tensor, label: str) -> torch.Tensor:
    flat = _flat(tensor, "allgather")
    rows = flat.new_empty(group.size, flat.numel())
    rows[group.rank] = flat
    bounds = [rank * flat.numel() for rank in range(group.size + 1)]
    with group.call("allgather", label, f"({_contents(flat)})", flat.nbytes):
        transfers.gather_in_place(group.mpi, rows.view(-1), bounds)
    return rows.view(group.size, *tensor.shape)


def concatenate(group: Group, rows: torch.Tensor, label: str) -> torch.Tensor:
    """Every rank's rows, in rank order. Their numbers may differ."""
    counts = allgather(group, torch.tensor(len(rows)), label).tolist()
    bounds = [0, *itertools.accumulate(counts)]
    whole = rows.new_empty(bounds[-1], *rows.shape[1:])
    whole[bounds[group.rank] : bounds[group.rank + 1]] = rows
    width = rows.shape[1:].numel()
    with group.call("allgatherv", label, f"({_contents(whole)})", whole.nbytes):
        transfers.gather_in_place(group.mpi, whole.view(-1), [bound * width for bound in bounds])
    return whole


def _flat(tensor: torch.Tensor, op: str) -> torch.Tensor:
    """The values in logical order, so that ranks with unlike memory formats still agree."""
    if not isinstance(tensor, torch.Tensor):
        raise UsageError(f"{op} got a {type(tensor).__name__}.\nWrap it with torch.tensor(...).")
    if not tensor.is_cpu or tensor.layout != torch.strided:
        raise UsageError(
            f"{op} got a {tensor.layout} tensor on {tensor.device}.\n"
            "It takes dense tensors on the CPU: use .cpu() or .to_dense()."
        )
    return tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)


def _contents(tensor: torch.Tensor) -> str:
    return f"{tensor.numel():,} {type_name(tensor.dtype)}"


def _write_back(tensor: torch.Tensor, flat: torch.Tensor) -> None:
    if flat.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(flat.view(tensor.shape))
