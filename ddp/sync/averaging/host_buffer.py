"""A flat buffer in host memory, averaged through a shared window or by plain MPI.

In a window, each rank of the host has a region with its own buffer, and owns one slice of all of
them. It sums that slice over the regions, and writes the mean back into each.
"""

import ctypes
import math

import torch

from ddp.comm.core.group import Group
from ddp.comm.paths import compression, transfers
from ddp.comm.paths.choice import paths_of
from ddp.comm.paths.one_thread import on_one_thread
from ddp.comm.paths.window import Arena, Window, split_evenly
from ddp.sync.averaging.reduction import Reduction, average_over

# A block is summed, scaled and handed out while it is still in the core's cache.
_BLOCK_BYTES = 256 * 1024


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy a flat tensor, by memmove if possible, which does not first read what it overwrites."""
    plain = source.dtype == target.dtype and not (source.is_conj() or source.is_neg())
    if plain and type(source) is torch.Tensor and torch.get_num_threads() == 1:
        ctypes.memmove(target.data_ptr(), source.data_ptr(), target.nbytes)
    else:
        target.copy_(source)


class HostBuffer:
    """A flat buffer in host memory, whose values `start` replaces by the ranks' mean."""

    def __init__(
        self,
        group: Group,
        *,
        arena: Arena,
        window: Window | None,
        offset: int,
        count: int,
        dtype: torch.dtype,
        reduction: Reduction,
    ) -> None:
        """The buffer begins `offset` bytes into `arena`, which is our region of any `window`."""
        self._group = group
        self._arena = arena
        self._offset = offset
        self._reduction = reduction
        self._scale = reduction.scale(group.size)
        self._window = window
        self._across = window.across if window else None
        self.flat = arena.tensor(offset, count, dtype)
        self.shared = window is not None

        # This rank's slice is `flat[_low:_high]`, and is summed in blocks.
        self._low = self._high = 0
        self._values_per_block = _BLOCK_BYTES // dtype.itemsize
        # For each block, its memory in every region: ours first, and then the other ranks'.
        self._blocks: list[tuple[torch.Tensor, ...]] = []
        # By index of the block: values that `put` has left where they were.
        self._uncopied: dict[int, torch.Tensor] = {}
        if window and window.layout.local_rank < window.layout.slices:
            me = window.layout.local_rank
            self._low, self._high = split_evenly(count, window.layout.slices)[me : me + 2]
            regions = window.regions[me:] + window.regions[:me]
            slices = [r.tensor(offset, count, dtype)[self._low : self._high] for r in regions]
            blocks_by_region = [each.split(self._values_per_block) for each in slices]
            self._blocks = list(zip(*blocks_by_region, strict=True))

    def part(self, start: int, count: int) -> torch.Tensor:
        """View `count` values, as a tensor with a storage and a version counter of its own."""
        return self._arena.tensor(self._offset + start * self.flat.itemsize, count, self.flat.dtype)

    def put(self, start: int, values: torch.Tensor) -> None:
        """Supply flat `values`, which must then stay unchanged until the average is done.

        No other rank reads this rank's slice, so whole blocks of it are summed from where they
        are, which saves copying them.
        """
        end = start + len(values)
        each = self._values_per_block
        # The blocks of our slice that the values cover entirely are `first_block:end_block`.
        first_block = max(0, math.ceil((start - self._low) / each))
        end_block = (min(end, self._high) - self._low) // each
        if first_block >= end_block:
            _copy(self.flat[start:end], values)
            return
        low = self._low + first_block * each
        high = self._low + end_block * each
        _copy(self.flat[start:low], values[: low - start])
        _copy(self.flat[high:end], values[high - start :])
        covered = values[low - start : high - start].split(each)
        self._uncopied.update(enumerate(covered, first_block))

    @on_one_thread
    def start(self, label: str, arguments: str) -> None:
        """Average the buffer. It is collective, and on the host it is done when this returns."""
        group = self._group
        with group.call("allreduce", label, arguments, self.flat.nbytes):
            if not self.shared:
                average_over(paths_of(group).mpi, self.flat, self._reduction)
                return
            self._pass_slices(to_owners=True)
            if self._across:
                self._average_across_hosts()
            else:
                self._average_my_slice()
            self._pass_slices(to_owners=False)
            group.layout().barrier()  # the other ranks write the rest of our buffer

    def _pass_slices(self, to_owners: bool) -> None:
        if (window := self._window) and window.scattered:
            bounds = split_evenly(len(self.flat), window.layout.slices)
            window.pass_slices(self._offset, [n * self.flat.itemsize for n in bounds], to_owners)

    def seal(self) -> None:
        """Nothing to do: only a GPU's buffer must be told that all values have been supplied."""

    def finish(self) -> None:
        """Nothing to do: only a GPU's average goes on after `start` has returned."""

    def forget(self) -> None:
        """Drop whatever was put for an average that failed."""
        self._uncopied.clear()

    def _average_my_slice(self) -> None:
        """Average this rank's slice over the regions, for a group on one host."""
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
        """Sum this rank's slice on the host and then across hosts, so it crosses the link once."""
        assert self._across
        home = self.flat[self._low : self._high]
        if not len(home):
            return
        wide_type = transfers.WIDER.get(home.dtype)
        totals = torch.empty_like(home, dtype=wide_type) if wide_type else home
        blocks = list(zip(totals.split(self._values_per_block), self._blocks, strict=True))
        for index, (total, (mine, *others)) in enumerate(blocks):
            own = self._uncopied.pop(index, mine)
            if own is not mine or wide_type:  # otherwise `total` is that very memory
                total.copy_(own)
            for other in others:
                total.add_(other)
        wire = self._reduction.wire_for(home)
        if wire:
            compression.scaled_sum(self._across, totals, self._scale, wire)
        else:
            self._across.allreduce(totals, "sum")
        scale = totals.new_tensor(self._scale)
        for total, (mine, *others) in blocks:
            if not wire:
                total.mul_(scale)
            if wide_type:
                mine.copy_(total)
            for other in others:
                other.copy_(total)
