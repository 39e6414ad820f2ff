"""Brings a tensor of any layout into a form that a data path can read, and back."""

import torch

from ddp.comm.core.group import Group
from ddp.comm.paths import choice, gpus
from ddp.comm.paths.transfers import type_name
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.recorders.torch_distributed import gpu


def require_dense(tensor: torch.Tensor, op: str) -> None:
    """Raise unless it is a dense tensor, on the CPU or a GPU, with memory of its own."""
    if type(tensor) is not torch.Tensor:
        if not isinstance(tensor, torch.Tensor):
            raise UsageError(f"{op} got a {type(tensor).__name__}.\nWrap it: torch.tensor(...).")
        if hasattr(tensor, "__tensor_flatten__"):
            raise UsageError(
                f"{op} got a {type(tensor).__name__}, which has no memory of its own.\n"
                "Give the plain tensor inside it, such as .to_local()."
            )
    if not (tensor.is_cpu or gpu.holds(tensor)) or tensor.layout is not torch.strided:
        raise UsageError(
            f"{op} got a {tensor.layout} tensor on {tensor.device}.\n"
            "It takes dense tensors on the CPU or a GPU: use .cpu() or .to_dense()."
        )


def _plain(tensor: torch.Tensor, op: str) -> torch.Tensor:
    """Return the values without autograd, and with any lazy conjugation or negation applied."""
    require_dense(tensor, op)
    if tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        return tensor.detach().resolve_conj().resolve_neg()
    return tensor


def for_mpi(tensor: torch.Tensor, op: str) -> torch.Tensor:
    """Return the values in contiguous memory that MPI can read. They are copied if need be."""
    return gpus.readable_by_mpi(_plain(tensor, op))


def for_path(group: Group, tensor: torch.Tensor, op: str) -> torch.Tensor:
    """Do as `for_mpi`, but leave the values on their GPU if NCCL may carry them.

    Call it before entering the collective, since it may raise or wait for the GPU.
    """
    tensor = _plain(tensor, op)
    stays = tensor.is_cpu or choice.may_use_nccl(group)
    return tensor.contiguous() if stays else gpus.readable_by_mpi(tensor)


def contents(tensor: torch.Tensor) -> str:
    """Describe a tensor as ranks compare it, such as "1,024 float32"."""
    return f"{tensor.numel():,} {type_name(tensor.dtype)}"


def write_back(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Copy `values` into `tensor`, if `for_mpi` or `for_path` had to make them as a copy."""
    if values is not tensor and values.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(values)
