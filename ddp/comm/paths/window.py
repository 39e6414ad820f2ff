"""Memory that the ranks of one host share.

This is a mapped file rather than an MPI window, because a file's pages can be reserved up front
(no bus error), it needs no MPI setting, and its tensors stay valid until they are collected.
"""

import contextlib
import functools
import mmap
import os
import shutil
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ddp.comm.core.group import Group
from ddp.comm.core.hosts import HostLayout
from ddp.comm.paths.tcp_ring import mpi_path_for
from ddp.comm.paths.transfers import DataPath, MpiPath
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.report.phrases import size_text

SHM = Path("/dev/shm")
_ALIGNMENT = 64
# MPI's own segments there are not reserved, and would fault if we took the last pages.
_SPARE_BYTES_PER_RANK = 4 << 20

Exchange = Callable[[Any], list[Any]]  # gives every rank's value


class Arena:
    """A stretch of mapped memory, whose parts can be viewed as tensors."""

    def __init__(self, memory: mmap.mmap, start: int = 0) -> None:
        self._memory = memory
        self._start = start

    @classmethod
    def private(cls, size: int) -> "Arena":
        return cls(mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE))

    def view(self, offset: int, size: int) -> memoryview:
        return memoryview(self._memory)[self._start + offset : self._start + offset + size]

    def tensor(self, offset: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        """View a part as a flat tensor with its own storage, so saving it saves nothing else."""
        if not count:
            return torch.empty(0, dtype=dtype, device="cpu")
        return torch.frombuffer(self._memory, dtype=dtype, count=count, offset=self._start + offset)


def aligned(size: int, alignment: int = _ALIGNMENT) -> int:
    """Round `size` up to a multiple of `alignment`."""
    return -(-size // alignment) * alignment


def split_evenly(count: int, parts: int) -> list[int]:
    """Return the bounds of `parts` slices of a flat tensor, no two of which share a cache line."""
    each = aligned(-(-count // parts))
    return [min(part * each, count) for part in range(parts + 1)]


def free_shared_bytes() -> int:
    try:
        return shutil.disk_usage(SHM).free
    except OSError:
        return 0


@dataclass(frozen=True)
class Window:
    """Memory that the ranks of a host share, in regions."""

    regions: list[Arena]  # the same for the ranks of a host
    layout: HostLayout
    across: DataPath | None  # to the ranks that own our slice on the other hosts
    # To the host's other ranks, if a restart has scattered them. Each then has regions of its own.
    scattered: MpiPath | None

    def pass_slices(self, offset: int, bounds: Sequence[int], to_owners: bool) -> None:
        """Among scattered ranks, do with messages what shared memory does by itself.

        Each slice of each region goes to that slice's owner, or comes back from it. The slices have
        these `bounds`, in bytes from `offset`.
        """
        assert self.scattered
        me = self.layout.local_rank
        others = [rank for rank in range(len(self.regions)) if rank != me]

        def slice_of(region: int, owner: int) -> torch.Tensor:
            low, high = bounds[owner : owner + 2] if owner < self.layout.slices else (0, 0)
            return self.regions[region].tensor(offset + low, high - low, torch.uint8)

        ours = {rank: slice_of(me, rank) for rank in others}
        owned = {rank: slice_of(rank, me) for rank in others}
        self.scattered.swap(*((ours, owned) if to_owners else (owned, ours)))


class _Proposal(NamedTuple):
    """What each rank tells the others before a window is made."""

    file_id: str  # a host uses that of its first rank
    needed_bytes: int
    free_bytes: int


def open_window(
    group: Group, region_bytes: int, each_rank: bool, purpose: str, exchange: Exchange | None = None
) -> Window | None:
    """Map shared memory on every host: one region, or one for `each_rank`. Collective.

    If any host cannot, every rank gets None, with a warning that names `purpose` unless that is
    empty. Inside a call, pass `exchange=group.allgather_json`, which begins no call of its own.
    """
    exchange = exchange or functools.partial(group.exchange, label="shared window")
    if group.size == len(group.hosts) or not region_bytes or not group.job.may_share_memory:
        return None
    layout = group.layout()
    if len(layout.sharers) > len(layout.hosts) and not each_rank:
        return None  # only sums are worth the messages of `pass_slices`
    local = layout.local_ranks
    sharers = layout.own_sharers
    region_bytes = aligned(region_bytes, mmap.PAGESIZE)
    regions = len(local) if each_rank else 1
    total = region_bytes * regions
    mine = _Proposal(
        file_id=uuid.uuid4().hex,
        needed_bytes=total + len(local) * _SPARE_BYTES_PER_RANK,
        free_bytes=free_shared_bytes(),
    )
    proposals = [_Proposal(*fields) for fields in exchange(mine)]
    _, needed, free = max(proposals, key=lambda each: each.needed_bytes - each.free_bytes)
    if needed > free:
        problem = f"needs {size_text(needed)} of {SHM}, and {size_text(free)} is free"
    else:
        try:
            path = SHM / f"ddp-window-{proposals[sharers[0]].file_id}"
            memory = _map_together(exchange, layout, path, total)
            across = mpi_path_for(group.job, layout.across) if layout.across else None
            scattered = mpi_path_for(group.job, layout.within) if sharers != local else None
            arenas = [Arena(memory, n * region_bytes) for n in range(regions)]
            return Window(arenas, layout, across, scattered)
        except OSError as error:
            problem = f"could not get {size_text(total)} of {SHM} ({error})"
    if purpose:
        group.job.warn(
            f"the shared window for {purpose} {problem}. Using plain MPI, which is slower. "
            f"Enlarge {SHM} (docker run --shm-size), or set DDP_NO_SHM=1 to silence this."
        )
    return None


def _map_together(exchange: Exchange, layout: HostLayout, path: Path, size: int) -> mmap.mmap:
    """Create and map the host's file. It raises the same OSError on every rank, or on none."""

    def raise_if_any(problem: str) -> None:
        if problems := list(filter(None, exchange(problem))):
            raise OSError(problems[0])

    with contextlib.ExitStack() as cleanup:
        problem = ""
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            cleanup.callback(os.close, descriptor)
        except OSError as error:
            problem = error.strerror or str(error)
        try:
            raise_if_any(problem)
        finally:
            # Remove the name before the file holds any memory, so that a killed job leaks none.
            with ignoring(OSError):
                path.unlink()
        # Ranks in separate containers can share a host name and yet not a /dev/shm.
        status = os.fstat(descriptor)
        files = exchange([status.st_dev, status.st_ino])
        if any(files[r] != files[ranks[0]] for ranks in layout.sharers for r in ranks):
            raise OSError("the ranks do not see the same one")
        try:
            # Each rank reserves its own part, which places those pages near its cores.
            share = aligned(-(-size // len(layout.own_sharers)), mmap.PAGESIZE)
            os.posix_fallocate(descriptor, layout.place_among_sharers * share, share)
        except OSError as error:
            problem = error.strerror or str(error)
        raise_if_any(problem)
        return mmap.mmap(descriptor, size)
