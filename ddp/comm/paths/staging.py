"""Reduces an ordinary tensor through a small shared window, one cache-sized chunk at a time.

Each rank owns a block of the chunk. It lays out the other blocks in its outbox, reduces its own
from the others' outboxes, and puts the result back there. Main memory sees the tensor read once
and written once. The copies are memcpy's and the sums NumPy's, which start quicker than torch's.
"""

import functools
import mmap
import platform
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ddp.comm.core.group import Group
from ddp.comm.core.waiting import wait_until
from ddp.comm.paths import transfers
from ddp.comm.paths.one_thread import on_one_thread
from ddp.comm.paths.window import Window, open_window, split_evenly

_SMALLEST_BLOCK_BYTES = 16 << 10  # below this, MPI's own allreduce is as quick
_BLOCK_BYTES = 512 << 10
_LARGEST_CHUNK_BYTES = 4 << 20  # also the chunk across hosts, where every message costs a delay
# On other processors a store may overtake an earlier one, and Python has no fences. There we must
# use MPI's barrier in place of our own counters.
_STORES_ARE_ORDERED = platform.machine() == "x86_64"

_opened: "weakref.WeakKeyDictionary[Group, WindowPath | None]" = weakref.WeakKeyDictionary()


def staging_for(group: Group, label: str, arguments: str, size: int) -> "WindowPath | None":
    """Return the group's window for an allreduce of `size` bytes, or None if it gains nothing.

    The first allreduce that is large enough opens the window, which is collective.
    """
    if size < 2 * _SMALLEST_BLOCK_BYTES or group.size == len(group.hosts):
        return None
    if group.job.data_path == "gloo":  # Gloo carries every call of that size
        return None
    if size < max(map(len, group.hosts)) * _SMALLEST_BLOCK_BYTES:
        return None
    if group not in _opened:
        # Check the arguments first. A rank with a smaller tensor is not here, and would otherwise
        # be reported as disagreeing with the calls that open the window.
        with group.call("allreduce", label, arguments, size):
            pass
        chunk_bytes = _LARGEST_CHUNK_BYTES
        if len(group.hosts) == 1:
            chunk_bytes = min(chunk_bytes, group.size * _BLOCK_BYTES)
        region_bytes = chunk_bytes + mmap.PAGESIZE  # the outbox, and a page for its counter
        window = open_window(group, region_bytes, each_rank=True, purpose="large allreduces")
        _opened[group] = WindowPath(group, window, chunk_bytes) if window else None
    return _opened[group]


@dataclass(frozen=True)
class _ChunkLayout:
    """Where this rank reads and writes, for a chunk of one size and dtype."""

    own_block: slice  # of the chunk
    # The parts of the chunk before and after that block, each with its place in our outbox.
    others_blocks: list[tuple[slice, memoryview]]
    copies: list[memoryview]  # the other ranks' values for our block, in their outboxes
    operands: list[Any]  # the same memory, as arrays or tensors


class WindowPath(transfers.MpiPath):
    """The `DataPath` that reduces through the host's shared window."""

    def __init__(self, group: Group, window: Window, chunk_bytes: int) -> None:
        super().__init__(group.mpi)
        self._window = window
        self._layout = window.layout
        self._across = window.across
        self.chunk_bytes = chunk_bytes
        self.outboxes = [region.view(0, chunk_bytes) for region in window.regions]
        # How many barriers each rank has reached.
        self._arrivals = [region.view(chunk_bytes, 8).cast("q") for region in window.regions]
        self._chunk_layout = functools.lru_cache(maxsize=256)(self._lay_out_chunk)

    @torch.inference_mode(False)  # its tensors are cached, and may be used outside that mode
    def _lay_out_chunk(self, size: int, dtype: torch.dtype) -> _ChunkLayout:
        me = self._layout.local_rank
        low = high = size  # a rank that owns no slice has an empty block
        if me < self._layout.slices:
            low, high = split_evenly(size, self._layout.slices)[me : me + 2]
        rest = [part for part in (slice(0, low), slice(high, size)) if part.start < part.stop]
        other_outboxes = self.outboxes[:me] + self.outboxes[me + 1 :]
        copies = [outbox[low:high] for outbox in other_outboxes if low < high]
        return _ChunkLayout(
            own_block=slice(low, high),
            others_blocks=[(part, self.outboxes[me][part]) for part in rest],
            copies=copies,
            operands=[_typed(copy, dtype) for copy in copies],
        )

    @on_one_thread
    def allreduce(self, tensor: torch.Tensor, op: str) -> None:
        memory: Any = transfers.buffer(tensor)
        whole = memoryview(memory)
        dtype = tensor.dtype
        with np.errstate(all="ignore"):
            for start in range(0, len(whole), self.chunk_bytes):
                chunk = whole[start : start + self.chunk_bytes]
                layout = self._chunk_layout(len(chunk), dtype)
                for part, in_outbox in layout.others_blocks:
                    in_outbox[:] = chunk[part]
                self._barrier(len(chunk), before_sums=True)
                if mine := chunk[layout.own_block]:
                    self._reduce_block(_typed(mine, dtype), layout.operands, op)
                    for copy in layout.copies:
                        copy[:] = mine
                self._barrier(len(chunk), before_sums=False)
                for part, in_outbox in layout.others_blocks:
                    chunk[part] = in_outbox

    def _reduce_block(self, mine: Any, others: list[Any], op: str) -> None:
        """Reduce `mine` in place, first with this host's `others` and then across the hosts."""
        narrow = isinstance(mine, torch.Tensor)  # see `_typed`
        total = _widened(mine) if narrow else mine
        for other in others:
            transfers.OPERATORS[op].numpy(total, _widened(other) if narrow else other, out=total)
        if self._across:
            self._across.allreduce(torch.from_numpy(total), "sum" if op == "mean" else op)
        if op == "mean":
            total /= self.size
        if narrow:
            mine.copy_(torch.from_numpy(total))

    def _barrier(self, size: int, before_sums: bool) -> None:
        """Wait for this host's ranks, and for what they have written of a chunk of that size."""
        if self._window.scattered:
            return self._window.pass_slices(0, split_evenly(size, self._layout.slices), before_sums)
        if not _STORES_ARE_ORDERED:
            return self._layout.barrier()
        mine = self._arrivals[self._layout.local_rank]
        count = mine[0] = mine[0] + 1
        for theirs in self._arrivals:
            if theirs[0] < count:
                wait_until(functools.partial(_has_reached, theirs, count))


def _has_reached(arrivals: memoryview, count: int) -> bool:
    return arrivals[0] >= count


def _typed(memory: memoryview, dtype: torch.dtype) -> Any:
    """View the memory as a NumPy array, or as a tensor if its values must first be widened."""
    if dtype in transfers.WIDER:
        return torch.frombuffer(memory, dtype=dtype)
    return np.frombuffer(memory, transfers.numpy_type(dtype))


def _widened(tensor: torch.Tensor) -> Any:
    return tensor.to(transfers.WIDER[tensor.dtype]).numpy()
