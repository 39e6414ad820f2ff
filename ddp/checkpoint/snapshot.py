"""A copy of tensors in memory, laid out as a safetensors file.

The library's own writer would copy them again, and hold the GIL while training should go on.
"""

import json
import mmap
from collections.abc import Mapping

import torch

from ddp.comm.paths.window import aligned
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
_LENGTH_BYTES = 8

Tensors = Mapping[str, torch.Tensor]


def form_of(tensors: Tensors) -> list[object]:
    return [(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]


class FileLayout:
    """Where tensors of some form go in the file. Any other dtype is stored as its bytes."""

    def __init__(self, tensors: Tensors, outline: str, slack: int = 0) -> None:
        """`slack` is the room for a later outline that is longer."""
        self.form, entries = form_of(tensors), {}
        self.starts: dict[str, int] = {}
        size = 0
        # Widest first, so that each is aligned without the gaps that the format forbids.
        for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
            entries[name] = {
                "dtype": _TYPE_NAMES.get(tensor.dtype, "U8"),
                "shape": list(tensor.shape) if tensor.dtype in _TYPE_NAMES else [tensor.nbytes],
                "data_offsets": [size, size + tensor.nbytes],
            }
            self.starts[name] = size
            size += tensor.nbytes
        self._entries = f"{', ' * bool(entries)}{json.dumps(entries)[1:]}"
        self.opening_size = aligned(_LENGTH_BYTES + len(self._header(outline)) + slack)
        self.size = self.opening_size + size

    def _header(self, outline: str) -> str:
        return f'{{"__metadata__": {{"outline": {json.dumps(outline)}}}{self._entries}'

    def opening(self, outline: str) -> bytes:
        """What comes before the tensors. Longer than `opening_size` if the outline does not fit."""
        room = self.opening_size - _LENGTH_BYTES
        return room.to_bytes(_LENGTH_BYTES, "little") + self._header(outline).encode().ljust(room)

    def homes(self, tensors: Tensors, memory: mmap.mmap, start: int = 0) -> list[torch.Tensor]:
        """The place of each tensor, in a file that begins at `start`."""

        def home(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if not (count := tensor.numel()):
                return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            offset = start + self.opening_size + self.starts[name]
            flat = torch.frombuffer(memory, dtype=tensor.dtype, count=count, offset=offset)
            return flat.view(tensor.shape)

        return [home(*item) for item in tensors.items()]


def copy_all(homes: list[torch.Tensor], tensors: Tensors) -> None:
    with torch.no_grad():
        torch._foreach_copy_(homes, list(tensors.values()))


def take_snapshot(tensors: Tensors, outline: str) -> mmap.mmap:
    layout = FileLayout(tensors, outline)
    memory = mmap.mmap(-1, layout.size, mmap.MAP_PRIVATE)
    with ignoring(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # page faults cost more than the copy
    memory[: layout.opening_size] = layout.opening(outline)
    copy_all(layout.homes(tensors, memory), tensors)
    return memory
