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
from ddp.comm.paths.window import Window, open_window, split_evenly

_SMALLEST_BLOCK_BYTES = 16 << 10  # below this, MPI's own allreduce is as quick
_BLOCK_BYTES = 512 << 10
_LARGEST_CHUNK_BYTES = 4 << 20  # also the chunk across hosts, where every message costs a delay
# Elsewhere a store may overtake an earlier one, and only MPI's barrier has the fences.
_STORES_ARE_ORDERED = platform.machine() == "x86_64"

_opened: "weakref.WeakKeyDictionary[Group, WindowPath | None]" = weakref.WeakKeyDictionary()


def staging_for(group: Group, roll_call: tuple[str, str, str, int]) -> "WindowPath | None":
    """Collective the first time that it is worth having, once the ranks agree on that call."""
    size = roll_call[-1]
    if size < 2 * _SMALLEST_BLOCK_BYTES or group.size == len(group.hosts):
        return None
    if group.job.data_path == "gloo":  # which carries every call of that size
        return None
    if size < max(map(len, group.hosts)) * _SMALLEST_BLOCK_BYTES:
        return None
    if group not in _opened:
        with group.call(*roll_call):
            pass
        chunk_bytes = _LARGEST_CHUNK_BYTES
        if len(group.hosts) == 1:
            chunk_bytes = min(chunk_bytes, group.size * _BLOCK_BYTES)
        region_bytes = chunk_bytes + mmap.PAGESIZE
        window = open_window(group, region_bytes, each_rank=True, purpose="large allreduces")
        _opened[group] = WindowPath(group, window, chunk_bytes) if window else None
    return _opened[group]


@dataclass(frozen=True)
class _Plan:
    """For a chunk of one size and dtype."""

    mine: slice
    outbox: list[tuple[slice, memoryview]]  # the parts of the chunk before and after that
    offered: list[memoryview]  # this rank's block in the other outboxes
    operands: list[Any]  # the same, as arrays or tensors


class WindowPath(transfers.MpiPath):
    """The `DataPath` that reduces through the host's shared window."""

    def __init__(self, group: Group, window: Window, chunk_bytes: int) -> None:
        super().__init__(group.mpi)
        self._layout, self._across, self.chunk_bytes = window.layout, window.across, chunk_bytes
        self.outboxes = [region.view(0, chunk_bytes) for region in window.regions]
        self._arrivals = [region.view(chunk_bytes, 8).cast("q") for region in window.regions]
        self._plan = functools.lru_cache(maxsize=256)(self._make_plan)

    @torch.inference_mode(False)  # its tensors outlive the call that wants them
    def _make_plan(self, size: int, dtype: torch.dtype) -> _Plan:
        place, slices = self._layout.local_rank, self._layout.slices
        low, high = (
            split_evenly(size, slices)[place : place + 2] if place < slices else (size, size)
        )
        rest = (part for part in (slice(0, low), slice(high, size)) if part.start < part.stop)
        others = (*self.outboxes[:place], *self.outboxes[place + 1 :])
        offered = [outbox[low:high] for outbox in others if low < high]
        outbox = [(part, self.outboxes[place][part]) for part in rest]
        return _Plan(slice(low, high), outbox, offered, [_typed(o, dtype) for o in offered])

    def allreduce(self, tensor: torch.Tensor, op: str) -> None:
        memory: Any = transfers.buffer(tensor)
        whole, dtype = memoryview(memory), tensor.dtype
        with np.errstate(all="ignore"):
            for start in range(0, len(whole), self.chunk_bytes):
                chunk = whole[start : start + self.chunk_bytes]
                plan = self._plan(len(chunk), dtype)
                for part, place in plan.outbox:
                    place[:] = chunk[part]
                self._barrier()
                if mine := chunk[plan.mine]:
                    self._reduce_block(_typed(mine, dtype), plan.operands, op)
                    for place in plan.offered:
                        place[:] = mine
                self._barrier()
                for part, place in plan.outbox:
                    chunk[part] = place

    def _reduce_block(self, mine: Any, others: list[Any], op: str) -> None:
        narrow = isinstance(mine, torch.Tensor)
        total = _widened(mine) if narrow else mine
        for other in others:
            transfers.OPERATORS[op].numpy(total, _widened(other) if narrow else other, out=total)
        if self._across:
            self._across.allreduce(torch.from_numpy(total), "sum" if op == "mean" else op)
        if op == "mean":
            total /= self.size
        if narrow:
            mine.copy_(torch.from_numpy(total))

    def _barrier(self) -> None:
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
    """An array, or a tensor where the values must first be widened."""
    if dtype in transfers.WIDER:
        return torch.frombuffer(memory, dtype=dtype)
    return np.frombuffer(memory, _numpy_type(dtype))


@functools.cache
def _numpy_type(dtype: torch.dtype) -> "np.dtype[Any]":
    return np.dtype(transfers.type_name(dtype))


def _widened(tensor: torch.Tensor) -> Any:
    return tensor.to(transfers.WIDER[tensor.dtype]).numpy()
