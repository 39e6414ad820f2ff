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
Places = Mapping[str, int]  # where each tensor begins in some memory


def form_of(tensors: Tensors) -> list[object]:
    """List the tensors' names, dtypes and shapes, which decide their layout."""
    return [(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]


class FileLayout:
    """The place of each tensor in the file. A dtype that safetensors lacks is stored as bytes."""

    def __init__(self, tensors: Tensors, outline: str, slack: int = 0, start: int = 0) -> None:
        """`slack` is the room for a later outline that is longer.

        `start` is where the file will begin in its memory.
        """
        self.form = form_of(tensors)
        entries = {}
        starts = {}
        size = 0
        # Widest first, so that each is aligned without the gaps that the format forbids.
        for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
            entries[name] = {
                "dtype": _TYPE_NAMES.get(tensor.dtype, "U8"),
                "shape": list(tensor.shape) if tensor.dtype in _TYPE_NAMES else [tensor.nbytes],
                "data_offsets": [size, size + tensor.nbytes],
            }
            starts[name] = size
            size += tensor.nbytes
        # The JSON that follows the metadata. It is made once, since a backup writes it every step.
        self._entries = ", " + json.dumps(entries).removeprefix("{") if entries else "}"
        self.header_size = aligned(_LENGTH_BYTES + len(self._header_json(outline)) + slack)
        self.size = self.header_size + size
        self.places = {name: start + self.header_size + at for name, at in starts.items()}

    def _header_json(self, outline: str) -> str:
        return f'{{"__metadata__": {{"outline": {json.dumps(outline)}}}{self._entries}'

    def header(self, outline: str) -> bytes:
        """Return the bytes before the tensors. If the outline is too long, they exceed the room."""
        room = self.header_size - _LENGTH_BYTES
        return room.to_bytes(_LENGTH_BYTES, "little") + self._header_json(outline).encode().ljust(
            room
        )


def views_of(tensors: Tensors, places: Places, memory: mmap.mmap) -> list[torch.Tensor]:
    """Return a view for each tensor into `memory`."""

    def view(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if not (count := tensor.numel()):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        flat = torch.frombuffer(memory, dtype=tensor.dtype, count=count, offset=places[name])
        return flat.view(tensor.shape)

    return [view(*item) for item in tensors.items()]


def copy_all(views: list[torch.Tensor], tensors: Tensors) -> None:
    with torch.no_grad():
        torch._foreach_copy_(views, list(tensors.values()))


def take_snapshot(tensors: Tensors, outline: str) -> mmap.mmap:
    layout = FileLayout(tensors, outline)
    memory = mmap.mmap(-1, layout.size, mmap.MAP_PRIVATE)
    with ignoring(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # page faults cost more than the copy
    memory[: layout.header_size] = layout.header(outline)
    copy_all(views_of(tensors, layout.places, memory), tensors)
    return memory
