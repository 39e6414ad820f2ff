"""Sums that stand for a tensor's values. For a tensor on a GPU, the result stays there."""

import ctypes
import zlib
from typing import Any

import torch

from ddp_watchdog.recorders.torch_distributed import gpu

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SMALL_BYTES = 1 << 14  # up to here, zlib has finished before torch has begun
# To read a larger gradient on a CPU would take a few percent of the step. One NaN in a loss reaches
# nearly all of a gradient's values, so some of them will do.
_MOST_READ, _SAMPLES = 1 << 18, 256


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary tensor: not sparse, quantized, sharded or lazy."""
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_quantized
    return ordinary and tensor.layout is torch.strided and (tensor.is_cpu or gpu.holds(tensor))


def checksum(tensor: torch.Tensor) -> Any:
    """Return an integer that changes with any one bit of the tensor."""
    if not has_memory(tensor):
        return 0
    if tensor.is_cpu and tensor.nbytes <= _SMALL_BYTES and tensor.is_contiguous():
        return zlib.crc32(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
    words = tensor.detach().view(_WORDS[tensor.itemsize])
    total = words.sum(dtype=words.dtype)  # a wider type would have torch copy the tensor first
    return int(total) if tensor.is_cpu else total


def has_memory(tensor: torch.Tensor) -> bool:
    """A program may free a tensor's storage for a while. To read it then would crash the rank."""
    return bool(tensor.untyped_storage().nbytes())


def can_sum(tensor: Any) -> bool:
    is_tensor = isinstance(tensor, torch.Tensor) and is_plain(tensor) and not tensor.is_nested
    return is_tensor and tensor.itemsize in _WORDS and bool(tensor.numel())


def total(tensor: torch.Tensor) -> Any:
    """Return the sum of the values, which is finite only if they all are."""
    wide = torch.float64 if tensor.dtype is torch.float64 else torch.float32
    result = tensor.detach().sum(dtype=wide)
    return float(result) if tensor.is_cpu else result


def is_too_large_to_read(gradient: torch.Tensor) -> bool:
    return gradient.is_cpu and gradient.numel() > _MOST_READ and gradient.is_contiguous()


def total_of_a_sample(gradient: torch.Tensor) -> float:
    """Return the sum of evenly spread values of a contiguous tensor on the CPU."""
    stride = gradient.numel() // _SAMPLES | 1
    if gradient.dtype is not torch.float32:
        return float(total(gradient.view(-1)[::stride]))
    # Just after backward torch's own code has left the caches, which makes it several times slower.
    memory = (ctypes.c_char * gradient.nbytes).from_address(gradient.data_ptr())
    return float(sum(memoryview(memory).cast("B").cast("f")[::stride]))
