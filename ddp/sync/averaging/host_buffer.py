"""Flat buffers that can be averaged over the ranks: through a shared window, or by plain MPI."""

import ctypes

import torch

from ddp.comm.core.group import Group
from ddp.comm.paths import compression, transfers
from ddp.comm.paths.choice import paths_of
from ddp.comm.paths.window import Arena, Window, split_evenly
from ddp.sync.averaging.reduction import Reduction, average_over

# A block is summed, scaled and handed out while it is still in the core's cache.
_BLOCK_BYTES = 256 * 1024


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Of flat tensors. Unlike torch's copy, memcpy does not first read what it overwrites."""
    plain = source.dtype == target.dtype and not (source.is_conj() or source.is_neg())
    if plain and type(source) is torch.Tensor and torch.get_num_threads() == 1:
        ctypes.memmove(target.data_ptr(), source.data_ptr(), target.nbytes)
    else:
        target.copy_(source)


class HostBuffer:
    """A flat buffer in host memory, which `start` replaces by the ranks' mean."""

    def __init__(
        self,
        group: Group,
        mine: Arena,
        window: Window | None,
        offset: int,
        count: int,
        dtype: torch.dtype,
        reduction: Reduction,
    ) -> None:
        self._group, self._mine, self._offset, self._reduction = group, mine, offset, reduction
        self.flat = mine.tensor(offset, count, dtype)
        self.shared, self._scale = window is not None, reduction.scale(group.size)
        self._block_count = _BLOCK_BYTES // dtype.itemsize
        # This rank's slice, block by block: its own region's part first, then the other ranks'.
        self._blocks: list[tuple[torch.Tensor, ...]] = []
        self._low = self._high = 0
        self._uncopied: dict[int, torch.Tensor] = {}  # by block
        self._across = window.across if window else None
        if window and (place := window.layout.local_rank) < window.layout.slices:
            self._low, self._high = split_evenly(count, window.layout.slices)[place : place + 2]
            mine_first = [*window.regions[place:], *window.regions[:place]]
            slices = (r.tensor(offset, count, dtype)[self._low : self._high] for r in mine_first)
            self._blocks = list(zip(*(s.split(self._block_count) for s in slices), strict=True))

    def part(self, start: int, count: int) -> torch.Tensor:
        return self._mine.tensor(self._offset + start * self.flat.itemsize, count, self.flat.dtype)

    def put(self, start: int, values: torch.Tensor) -> None:
        """Supply flat `values`, which must then stay unchanged until `start` returns.

        No other rank reads this rank's slice, so whole blocks of it are summed from where they
        are, which saves copying them.
        """
        end, each = start + len(values), self._block_count
        first = max(0, -(-(start - self._low) // each))
        last = (min(end, self._high) - self._low) // each
        if first >= last:
            _copy(self.flat[start:end], values)
            return
        low, high = self._low + first * each, self._low + last * each
        _copy(self.flat[start:low], values[: low - start])
        _copy(self.flat[high:end], values[high - start :])
        self._uncopied.update(enumerate(values[low - start : high - start].split(each), first))

    def start(self, label: str, arguments: str) -> None:
        group = self._group
        with group.call("allreduce", label, arguments, self.flat.nbytes):
            if self.shared:
                if self._across:
                    self._average_across_hosts()
                else:
                    self._average_my_slice()
                group.layout().barrier()
            else:
                average_over(paths_of(group).mpi, self.flat, self._reduction)

    def seal(self) -> None:
        """All values have been supplied. Only a GPU's buffer needs to know."""

    def finish(self) -> None:
        """Only a GPU's average goes on after `start` has returned."""

    def forget(self) -> None:
        """Drop whatever was put for an average that failed."""
        self._uncopied.clear()

    def _average_my_slice(self) -> None:
        wide_type = transfers.WIDER.get(self.flat.dtype)
        # A tensor, since a Python number would be converted to one for every block.
        scale = self.flat.new_tensor(self._scale, dtype=wide_type)
        for index, (mine, neighbours, *others) in enumerate(self._blocks):
            # Summing into a block that had to be read anyway is the least memory traffic.
            total = neighbours.to(wide_type) if wide_type else neighbours
            total.add_(self._uncopied.pop(index, mine))
            for other in others:
                total.add_(other)
            total.mul_(scale)
            if wide_type:
                neighbours.copy_(total)
            for other in (mine, *others):
                other.copy_(neighbours)

    def _average_across_hosts(self) -> None:
        """The host's sum of this slice meets the other hosts' sums, so it crosses the link once."""
        assert self._across
        home = self.flat[self._low : self._high]
        if not len(home):
            return
        wide_type = transfers.WIDER.get(home.dtype)
        totals = torch.empty_like(home, dtype=wide_type) if wide_type else home
        blocks = list(zip(totals.split(self._block_count), self._blocks, strict=True))
        for index, (total, (mine, *others)) in enumerate(blocks):
            if (own := self._uncopied.pop(index, mine)) is not mine or wide_type:
                total.copy_(own)
            for other in others:
                total.add_(other)
        scale = self._scale
        if wire := self._reduction.wire_for(home):
            compression.scaled_sum(self._across, totals, scale, wire)
        else:
            self._across.allreduce(totals, "sum")
        factor = totals.new_tensor(scale)
        for total, regions in blocks:
            if not wire:
                total.mul_(factor)
            for region in regions if wide_type else regions[1:]:
                region.copy_(total)
