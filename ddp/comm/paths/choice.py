"""Chooses which `DataPath` carries a call: MPI, or one of the libraries NCCL and Gloo.

Each rank says in its header whether it wants the library, and all use it if any does. So a rank
whose tensor is on the CPU follows those whose tensors are on GPUs.
"""

import atexit
import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from ddp.comm.core.agreement import AgreedError
from ddp.comm.core.group import Group
from ddp.comm.paths import gpus, library_setup
from ddp.comm.paths.launch_order import launch_order
from ddp.comm.paths.library_path import LibraryPath
from ddp.comm.paths.tcp_ring import mpi_path_for
from ddp.comm.paths.transfers import MpiPath
from ddp_watchdog.model.evidence import ANY
from ddp_watchdog.model.gpu_kinds import CUDA
from ddp_watchdog.recorders.torch_distributed import gpu, groups
from ddp_watchdog.recorders.torch_distributed.gpu_calls import GpuBackend
from ddp_watchdog.recorders.torch_distributed.pending import Pending, pending_calls_of

LARGE_BYTES = 32 << 10  # Gloo takes a hundred times as long as MPI for a small call


@dataclass
class GroupPaths:
    """The data paths that one group has."""

    mpi: MpiPath
    library: LibraryPath | None = None  # NCCL or Gloo, started by the first call that needs it


_paths: "weakref.WeakKeyDictionary[Group, GroupPaths]" = weakref.WeakKeyDictionary()


def paths_of(group: Group) -> GroupPaths:
    """Return the group's paths. They are kept here, since a group is made without torch."""
    paths = _paths.get(group)
    if paths is None:
        paths = _paths.setdefault(group, GroupPaths(mpi_path_for(group.job, group.mpi)))
    return paths


def may_use_nccl(group: Group) -> bool:
    return group.may_use_library and group.job.data_path in ("auto", "nccl")


def wants_library(group: Group, tensor: torch.Tensor) -> bool:
    """Whether this rank asks for NCCL or Gloo to carry the tensor.

    Even if MPI then has to stand in, the call avoids the shared window, which is host memory.
    """
    return not tensor.is_cpu or (group.job.data_path == "gloo" and tensor.nbytes >= LARGE_BYTES)


def path_for_call(
    group: Group, library_wanted: bool, device: torch.device
) -> contextlib.AbstractContextManager[MpiPath | LibraryPath]:
    """Return a context that gives the path for the call that we are inside. Use it only there.

    `library_wanted` is what entering the call gave. `device` is where this rank has its tensors.
    The library starts on its first use.
    """
    if library_wanted and may_use_nccl(group):
        return _in_launch_order(group, device)
    paths = paths_of(group)
    if library_wanted and group.may_use_library and group.job.data_path == "gloo":
        return contextlib.nullcontext(paths.library or _start_library(group, torch.device("cpu")))
    return contextlib.nullcontext(paths.mpi)


@contextlib.contextmanager
def _in_launch_order(group: Group, device: torch.device) -> Iterator[MpiPath | LibraryPath]:
    with launch_order.turn(group):
        path = paths_of(group).library or _start_library(group, device)
        if isinstance(path, MpiPath):
            yield path
        else:
            with launch_order.after_the_latest(path.device):
                yield path


def library_for(group: Group, device: torch.device) -> LibraryPath | None:
    """Start and return the library that carries large tensors on `device`, or None for MPI.

    It is collective, unless the job's settings rule a library out.
    """
    setting = group.job.data_path
    is_ruled_out = setting == "mpi" or (setting == "auto" and device.type == "cpu")
    if is_ruled_out or not group.may_use_library:
        return None
    with group.call("barrier", "data path"), path_for_call(group, True, device):
        return paths_of(group).library


def _start_library(group: Group, device: torch.device) -> MpiPath | LibraryPath:
    """Start NCCL or Gloo. If it fails, fall back on MPI under `auto`, and raise otherwise."""
    setting = group.job.data_path
    if setting != "gloo" and not gpu.kind_of(device):
        device = gpu.in_use() or device
    kind = gpu.kind_of(device) or CUDA
    name = "Gloo" if setting == "gloo" else kind.library
    outer_phase = group.journal.phase
    group.journal.phase = f"starting {name}", 2 * library_setup.DEADLINE_S
    try:
        library = library_setup.start_library(group, name, device, may_share=setting != "auto")
    except library_setup.Unavailable as reason:
        group.may_use_library = False
        if setting != "auto":
            raise AgreedError(
                f"The data path is {setting}, but {name} cannot be used: {reason}.\n"
                "Mend that, or choose auto or mpi for --data-path or DDP_DATA_PATH."
            ) from None
        group.warn(
            f"{name} cannot be used: {reason}. MPI carries the GPUs' data, which is slower. "
            "DDP_DATA_PATH=mpi silences this."
        )
        return paths_of(group).mpi
    finally:
        group.journal.phase = outer_phase
    paths_of(group).library = library
    watchdog = group.job.watchdog
    watchdog.correct(route=replace(watchdog.identity.route, library=name))
    close = functools.partial(_close_library, group)
    group.on_free.append(close)
    # Gloo needs none of this. Its calls are over when they return, and its connections should
    # stay open until all ranks have left.
    if name != "Gloo":
        gpu.note_kind(device)
        _follow_on_the_gpu(group, library)
        group.on_free.insert(0, functools.partial(atexit.unregister, close))
        atexit.register(close)
    return library


def _follow_on_the_gpu(group: Group, library: LibraryPath) -> None:
    """Journal NCCL's calls a second time, on a channel that follows the GPU's progress.

    They return before they are done, so the group's own channel cannot show one that is stuck.
    """
    journal = group.journal
    pending = pending_calls_of(group.job.watchdog)
    channel = journal.open_channel(f"{group.name} ({library.name})", group.channel)
    group.on_free.insert(0, functools.partial(journal.close_channel, channel))
    backend = GpuBackend(library.device, lambda _: library.backend)
    followed = groups.Group(channel, group.members, backend)

    def launch(operation: Callable[[], Any]) -> Any:
        entry = group.latest_call, channel.index, channel.enter(), 0, ANY, ANY
        call = Pending(entry, followed, False, journal.thread_log(), caller=None)
        work = operation()
        pending.expect(call)
        pending.add(call, work, ends_by_itself=True)
        return work

    library.launch = launch


def _close_library(group: Group) -> None:
    """Shut the library down. A rank that has failed skips it, since its call may never end."""
    paths = paths_of(group)
    has_failed = hasattr(sys, "last_value")  # Python sets it for an uncaught exception
    if paths.library and not (has_failed or group.is_forked):
        library, paths.library = paths.library, None
        if library.name != "Gloo":
            gpus.wait_for(gpu.mark(library.device))
            getattr(library.backend, "shutdown", lambda: None)()  # torch 2.6 has none
