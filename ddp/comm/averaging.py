"""Flat buffers that can be averaged over the ranks: through a shared window, or by plain MPI."""

from collections.abc import Sequence

import torch

from ddp.comm import transfers
from ddp.comm.group import Group
from ddp.comm.window import Arena, aligned, open_window, split_evenly

# A block is summed, scaled and handed out while it is still in the core's cache.
_BLOCK_BYTES = 256 * 1024


class AveragingBuffer:
    def __init__(
        self,
        group: Group,
        mine: Arena,
        window: Sequence[Arena] | None,
        offset: int,
        count: int,
        dtype: torch.dtype,
    ) -> None:
        self._group, self._mine, self._offset = group, mine, offset
        self.flat = mine.tensor(offset, count, dtype)
        self.shared = window is not None
        self._blocks: list[tuple[torch.Tensor, ...]] = []
        if window:
            low, high = split_evenly(count, group.size)[group.rank : group.rank + 2]
            mine_first = [*window[group.rank :], *window[: group.rank]]
            slices = (region.tensor(offset, count, dtype)[low:high] for region in mine_first)
            blocks = (part.split(_BLOCK_BYTES // dtype.itemsize) for part in slices)
            self._blocks = list(zip(*blocks, strict=True))

    def part(self, start: int, count: int) -> torch.Tensor:
        return self._mine.tensor(self._offset + start * self.flat.itemsize, count, self.flat.dtype)

    def average(self, label: str, arguments: str) -> None:
        group = self._group
        with group.call("allreduce", label, arguments, self.flat.nbytes):
            if self.shared:
                self._average_my_slice()
                group.meet()
            elif group.size > 1:
                transfers.allreduce(group.mpi, self.flat, "mean")

    def _average_my_slice(self) -> None:
        scale = 1 / self._group.size
        wide_type = transfers.WIDER.get(self.flat.dtype)
        for mine, *others in self._blocks:
            total = mine.to(wide_type) if wide_type else mine
            for other in others:
                total.add_(other)
            total.mul_(scale)
            if wide_type:
                mine.copy_(total)
            for other in others:
                other.copy_(mine)


def allocate_buffers(
    group: Group, shapes: Sequence[tuple[int, torch.dtype]]
) -> list[AveragingBuffer]:
    """Collective. One buffer for each (count, dtype)."""
    sizes = [aligned(count * dtype.itemsize) for count, dtype in shapes]
    window = open_window(group, sum(sizes), group.size, "gradients")
    mine = window[group.rank] if window else Arena.private(sum(sizes))
    buffers, offset = [], 0
    for (count, dtype), size in zip(shapes, sizes, strict=True):
        buffers.append(AveragingBuffer(group, mine, window, offset, count, dtype))
        offset += size
    return buffers
