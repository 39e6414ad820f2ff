"""Reduces an ordinary tensor through a small shared window, one cache-sized chunk at a time.

Each rank owns a block of the chunk. It lays out the other blocks for their owners, reduces its
own, and lays out the result. Main memory sees the tensor read once and written once.
"""

import functools
import weakref
from dataclasses import dataclass

import torch

from ddp.comm import transfers
from ddp.comm.group import Group
from ddp.comm.window import Window, open_window, split_evenly

SMALLEST_BYTES = 256 << 10  # below this, MPI's own allreduce is as quick
_BLOCK_BYTES = 512 << 10
_LARGEST_CHUNK_BYTES = 4 << 20  # also the chunk across hosts, where every message costs a delay


@dataclass(frozen=True)
class _Plan:
    """The views for a chunk of one length and dtype."""

    sizes: list[int]  # of what comes before this rank's block, the block, and the rest
    outbox: tuple[torch.Tensor, ...]  # in those three parts
    results: tuple[torch.Tensor, ...]
    offered: list[torch.Tensor]  # this rank's block, as the other ranks have it


_opened: "weakref.WeakKeyDictionary[Group, Staging | None]" = weakref.WeakKeyDictionary()


class Staging:
    def __init__(self, window: Window, chunk_bytes: int) -> None:
        self._window, self._chunk_bytes = window, chunk_bytes
        self._plan = functools.lru_cache(maxsize=64)(self._make_plan)

    @classmethod
    def of(cls, group: Group, roll_call: tuple[str, str, str, int]) -> "Staging | None":
        """Collective the first time, when the ranks first agree on the call that wants it."""
        if group not in _opened:
            with group.call(*roll_call):
                pass
            size = _LARGEST_CHUNK_BYTES
            if len(group.hosts) == 1:
                size = min(size, group.size * _BLOCK_BYTES)
            window = open_window(group, 2 * size, each_rank=True, purpose="large allreduces")
            _opened[group] = cls(window, size) if window else None
        return _opened[group]

    @torch.inference_mode(False)  # the views outlive the call that wants them
    def _make_plan(self, count: int, dtype: torch.dtype) -> _Plan:
        regions, layout = self._window.regions, self._window.layout
        place, bounds = layout.local_rank, split_evenly(count, layout.slices)
        low, high = bounds[place : place + 2] if place < layout.slices else (count, count)
        sizes = [low, high - low, count - high]
        outboxes = [region.tensor(0, count, dtype).split(sizes) for region in regions]
        results = regions[0].tensor(self._chunk_bytes, count, dtype).split(sizes)
        offered = [outbox[1] for outbox in (*outboxes[:place], *outboxes[place + 1 :])]
        return _Plan(sizes, outboxes[place], results, offered)

    def allreduce(self, group: Group, tensor: torch.Tensor, op: str) -> None:
        """Two meetings a chunk suffice: between them, nobody writes to what another reads."""
        # An alias, because autograd is no more to notice this write than one of MPI's.
        flat = torch.frombuffer(transfers.buffer(tensor), dtype=tensor.dtype)
        across, fold = self._window.layout.across, transfers.FOLDS[op]
        wide_type = transfers.WIDER.get(flat.dtype)
        for chunk in flat.split(self._chunk_bytes // flat.itemsize):
            plan = self._plan(chunk.numel(), flat.dtype)
            before, mine, after = chunk.split_with_sizes(plan.sizes)
            theirs = [
                (place, part) for place, part in ((0, before), (2, after)) if plan.sizes[place]
            ]
            for place, part in theirs:
                plan.outbox[place].copy_(part)
            group.meet()
            if plan.sizes[1]:
                total = mine.to(wide_type) if wide_type else mine
                for other in plan.offered:
                    fold(total, other.to(wide_type) if wide_type else other)
                if across:
                    transfers.allreduce(across, total, "sum" if op == "mean" else op)
                if op == "mean":
                    total.div_(group.size)
                if wide_type:
                    mine.copy_(total)
                plan.results[1].copy_(mine)
            group.meet()
            for place, part in theirs:
                part.copy_(plan.results[place])
