"""Which `DataPath` carries a call. The ranks settle that in its argument check, by a vote.

One vote is enough, so a rank whose tensor is on the CPU follows those whose tensors are on GPUs.
"""

import atexit
import contextlib
import functools
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from ddp.comm.core.agreement import AgreedError
from ddp.comm.core.group import Group
from ddp.comm.paths import gpus, library_setup
from ddp.comm.paths.library_path import LibraryPath
from ddp.comm.paths.tcp_ring import mpi_path_for
from ddp.comm.paths.transfers import MpiPath
from ddp_recorders.torch_distributed import gpu, groups
from ddp_recorders.torch_distributed.pending import Pending, PendingCalls
from ddp_watchdog.model.evidence import ANY
from ddp_watchdog.rank.watchdog import Watchdog

LARGE_BYTES = 32 << 10  # Gloo takes a hundred times as long as MPI for a small call


@dataclass
class GroupPaths:
    """The data paths that one group has."""

    mpi: MpiPath
    library: LibraryPath | None = None  # NCCL or Gloo, started by the first call that needs it


_paths: "weakref.WeakKeyDictionary[Group, GroupPaths]" = weakref.WeakKeyDictionary()


def paths_of(group: Group) -> GroupPaths:
    paths = _paths.get(group)
    if paths is None:
        paths = _paths.setdefault(group, GroupPaths(mpi_path_for(group.job, group.mpi)))
    return paths


def may_use_nccl(group: Group) -> bool:
    return group.may_use_library and group.job.data_path in ("auto", "nccl")


def wants_library(group: Group, tensor: torch.Tensor) -> bool:
    """True also keeps the call out of the shared window, which holds only host memory."""
    return tensor.is_cuda or (group.job.data_path == "gloo" and tensor.nbytes >= LARGE_BYTES)


def path_for_call(group: Group, voted: bool, device: torch.device) -> MpiPath | LibraryPath:
    """Inside a call. `device` is where this rank has its tensors."""
    paths = paths_of(group)
    if voted and group.may_use_library and not paths.library and group.job.data_path != "mpi":
        _start(group, device)
    return paths.library if voted and paths.library else paths.mpi


def library_for(group: Group, device: torch.device) -> LibraryPath | None:
    """Collective, if the job may use one. The library that would carry large tensors there."""
    wanted = group.job.data_path
    if not group.may_use_library or wanted == "mpi" or (wanted, device.type) == ("auto", "cpu"):
        return None
    with group.call("barrier", "data path"):
        path_for_call(group, True, device)
    return paths_of(group).library


def _start(group: Group, device: torch.device) -> None:
    wanted, journal = group.job.data_path, group.journal
    name = "Gloo" if wanted == "gloo" else "NCCL"
    if name == "Gloo":
        device = torch.device("cpu")
    elif device.type != "cuda" and torch.cuda.is_initialized():
        device = torch.device("cuda", torch.cuda.current_device())
    outer, journal.phase = journal.phase, (f"starting {name}", 2 * library_setup.DEADLINE_S)
    try:
        library = paths_of(group).library = library_setup.start_library(
            group, name, device, wanted != "auto"
        )
    except library_setup.Unavailable as reason:
        group.may_use_library = False
        if wanted != "auto":
            raise AgreedError(
                f"The data path is {wanted}, but {name} cannot be used: {reason}.\n"
                "Mend that, or choose auto or mpi for --data-path or DDP_DATA_PATH."
            ) from None
        group.warn(
            f"NCCL cannot be used: {reason}. MPI carries the GPUs' data, which is slower. "
            "DDP_DATA_PATH=mpi silences this."
        )
        return
    finally:
        journal.phase = outer
    watchdog = group.job.watchdog
    watchdog.correct(route=replace(watchdog.identity.route, library=name))
    group.on_free.append(close := functools.partial(_close, group))
    # Gloo's calls are over when they return. Its connections stay until the ranks have all left.
    if name == "NCCL":
        follow_on_the_gpu(group, library)
        group.on_free.insert(0, functools.partial(atexit.unregister, close))
        atexit.register(close)


def follow_on_the_gpu(group: Group, library: LibraryPath) -> None:
    """NCCL's calls return before they are done, so their ends go on a channel of their own."""
    journal, pending = group.journal, _pending_calls(group.job.watchdog)
    channel = journal.open_channel(f"{group.name} (NCCL)", group.channel)
    group.on_free.insert(0, functools.partial(journal.close_channel, channel))
    (followed := groups.Group(channel, group.members, on_nccl=True)).device = library.device

    @contextlib.contextmanager
    def follow() -> Iterator[None]:
        entry = group.latest_call, channel.index, channel.enter(), 0, ANY, ANY
        call = Pending(entry, followed, False, journal.lane(), None)
        call.reached = gpu.mark(library.device)  # until then, it waits for its own kernels
        yield
        pending.add(call, None, ends_by_itself=True)

    library.follow = follow


@functools.cache
def _pending_calls(watchdog: Watchdog) -> PendingCalls:
    (pending := PendingCalls(watchdog.journal)).start()
    watchdog.before_close.append(pending.close)
    return pending


def _close(group: Group) -> None:
    """A rank that has failed must not wait for a call that may never end."""
    paths = paths_of(group)
    if paths.library and not (hasattr(sys, "last_value") or group.is_forked):
        library, paths.library = paths.library, None
        if library.name == "NCCL":
            gpus.wait_for(gpus.mark(library.device))
            getattr(library.backend, "shutdown", lambda: None)()  # torch 2.6 has none
