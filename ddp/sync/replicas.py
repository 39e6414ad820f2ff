"""Makes sure that every rank starts from the same model."""

import hashlib
import itertools
from collections.abc import Iterable

import torch
from torch import nn

from ddp.comm.core.group import Group
from ddp.comm.ops import collectives
from ddp.comm.paths.transfers import type_name
from ddp_watchdog.model.errors import MismatchError, UsageError
from ddp_watchdog.model.verdict import odd_ones_out
from ddp_watchdog.recorders.torch_distributed import gpu
from ddp_watchdog.report.phrases import describe_disagreement

NamedTensors = Iterable[tuple[str, torch.Tensor]]


def require_supported(tensors: NamedTensors) -> None:
    for name, tensor in tensors:
        if nn.parameter.is_lazy(tensor):
            raise UsageError(
                f"{name} belongs to a lazy module and has no shape yet.\n"
                "Run one batch through the model before wrapping it."
            )
        if not (tensor.is_cpu or gpu.holds(tensor)):
            raise UsageError(
                f"{name} is on {tensor.device}, and only the CPU, CUDA and XPU are supported.\n"
                "Move the model with .cpu() or .cuda()."
            )
        if isinstance(tensor, nn.Parameter) and tensor.layout != torch.strided:
            raise UsageError(f"{name} is a sparse parameter.\nStore its values in a dense one.")


def describe(name: str, tensor: torch.Tensor) -> str:
    """Put into words all that must be the same about a tensor on every rank, but its values."""
    text = f"{name} as {type_name(tensor.dtype)} {list(tensor.shape)}"
    if gpu.holds(tensor):
        text += " on a GPU"
    if not isinstance(tensor, nn.Parameter):
        return f"buffer {text}"
    strides = "" if tensor.is_contiguous() else f" with strides {list(tensor.stride())}"
    return f"{'' if tensor.requires_grad else 'frozen '}parameter {text}{strides}"


def digest(descriptions: object) -> str:
    return hashlib.blake2b(repr(descriptions).encode(), digest_size=6).hexdigest()


def require_same(group: Group, descriptions: list[str], what: str) -> None:
    """Compare the ranks' descriptions, and raise on all for the first that differs. Collective."""
    digests = group.exchange(digest(descriptions), what)
    if len(set(digests)) == 1:
        return
    entries = itertools.zip_longest(*group.exchange(descriptions, what), fillvalue="nothing there")
    unequal = next(entry for entry in entries if len(set(entry)) > 1)
    views = dict(zip(group.members, unequal, strict=True))
    raise MismatchError(
        f"the ranks' {what} differ: {describe_disagreement(views, 'had')}.\n"
        f"Build the same {what} on every rank. Look for a setting taken from the rank or its data.",
        odd_ones_out(views),
    )


def copy_from(group: Group, root: int, tensors: NamedTensors) -> None:
    """Give every rank the values that rank `root` has in the dense tensors. Collective."""
    for name, tensor in tensors:
        if tensor.layout == torch.strided:
            # An expanded tensor cannot be written, but the values behind it can.
            sizes = zip(tensor.shape, tensor.stride(), strict=True)
            stored = [size if stride else min(size, 1) for size, stride in sizes]
            values = tensor.detach().as_strided(stored, tensor.stride())
            collectives.broadcast(group, values, root, name)
