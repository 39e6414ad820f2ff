"""A copy of tensors in memory, laid out as a safetensors file.

The library's own writer would copy them again, and hold the GIL while training should go on.
"""

import json
import mmap
from collections.abc import Mapping

import torch

from ddp_watchdog.model.log import ignoring

_TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_LENGTH_BYTES, _ALIGNMENT = 8, 64


def take_snapshot(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> mmap.mmap:
    """Any other dtype is stored as its bytes."""
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    # Widest first, so that each is aligned without the gaps that the format forbids.
    ordered, starts, size = sorted(tensors, key=lambda name: -tensors[name].itemsize), [], 0
    for name in ordered:
        tensor = tensors[name]
        header[name] = {
            "dtype": _TYPE_NAMES.get(tensor.dtype, "U8"),
            "shape": list(tensor.shape) if tensor.dtype in _TYPE_NAMES else [tensor.nbytes],
            "data_offsets": [size, size + tensor.nbytes],
        }
        starts.append(size)
        size += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _ALIGNMENT)
    opening = len(text).to_bytes(_LENGTH_BYTES, "little") + text

    memory = mmap.mmap(-1, len(opening) + size, mmap.MAP_PRIVATE)
    with ignoring(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # page faults cost more than the copy
    memory[: len(opening)] = opening
    for name, start in zip(ordered, starts, strict=True):
        if count := (tensor := tensors[name]).numel():
            offset = len(opening) + start
            home = torch.frombuffer(memory, dtype=tensor.dtype, count=count, offset=offset)
            home.view(tensor.shape).copy_(tensor)
    return memory
