"""Makes the backend known to torch.distributed, and starts its default group."""

import functools
import itertools
import os
import weakref
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Reducer, Store

from ddp.session import Session
from ddp.torch_backend import debug_level, splitting
from ddp.torch_backend.process_group import NAME, MpiProcessGroup
from ddp.torch_backend.store import LazyFileStore
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.gpu_kinds import DEVICE_TYPES
from ddp_watchdog.recorders.torch_distributed.recorder import Recorder

# An older torch drops a handle that is written in Python, and then waits for it for ever.
_OLDEST_TORCH = "2.7"

_starts = itertools.count(1)
_stores: list[Store] = []  # torch keeps only their C++ halves alive
_worlds = 0  # how many default groups have been made


def start(session: Session, timeout: timedelta | None, store: Store | None) -> None:
    """Register the backend, and make its default group. Collective."""
    if torch.__version__ < _OLDEST_TORCH:
        raise UsageError(
            f"ddp.torch_backend needs torch {_OLDEST_TORCH} or later, not {torch.__version__}.\n"
            "Upgrade torch, or use ddp.DistributedDataParallel, which works with this one."
        )
    if dist.is_initialized():
        raise UsageError(
            "torch.distributed has already been started.\n"
            "Call ddp.torch_backend.init_process_group() once, in place of torch's own."
        )
    number = next(_starts)
    world = session.world
    watchdog = session.watchdog
    if timeout and 0 < watchdog.identity.hang_timeout_s < timeout.total_seconds():
        watchdog.correct(hang_timeout_s=timeout.total_seconds())

    def create(options: Any, _: object) -> MpiProcessGroup:
        global _worlds
        ranks = options.global_ranks_in_group
        if not ranks:
            _worlds += 1
        name = f"group {options.group_id[:12]}" if ranks else "default group"
        if _worlds > 1:  # after each new default group, torch gives out the same ids again
            name += f" ({_worlds})"
        group = world.subgroup(name, ranks) if ranks else world.duplicate(name)
        # torch fills in its default where the program gave none.
        own = options.timeout if options.timeout != dist.default_pg_timeout else timeout
        return MpiProcessGroup(group, own.total_seconds() if own else None)

    _set_torchruns_variables(session)
    _adapt_torch()
    debug_level.follow_variable()
    Recorder.of(watchdog).groups.begin_anew()  # for any groups on Gloo or NCCL
    dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu", *DEVICE_TYPES])
    folder = watchdog.scratch if len(session.hosts) == 1 else watchdog.identity.job_folder
    folder = world.exchange(str(folder), "store")[0]
    _stores.append(store or LazyFileStore(Path(folder, f"store-{number}")))
    dist.init_process_group(
        NAME, store=_stores[-1], rank=world.rank, world_size=world.size, timeout=timeout
    )


@functools.cache
def _adapt_torch() -> None:
    splitting.replace_split_group(NAME)
    # Under `join`, the reducer keeps only the C++ half of a handle, and would wait on it for ever.
    reducer: Any = Reducer
    original = reducer._set_forward_pass_work_handle
    handles: weakref.WeakKeyDictionary[Any, dist.Work] = weakref.WeakKeyDictionary()

    def set_handle(self: Any, work: dist.Work, *rest: Any) -> None:
        original(self, work, *rest)
        handles[self] = work

    reducer._set_forward_pass_work_handle = set_handle


def _set_torchruns_variables(session: Session) -> None:
    """Set the variables that torchrun would have set, since other libraries read them."""
    facts = {
        "RANK": session.rank,
        "WORLD_SIZE": session.size,
        "LOCAL_RANK": session.local_rank,
        "LOCAL_WORLD_SIZE": len(session.local_ranks),
        "GROUP_RANK": session.ranks_by_host.index(session.local_ranks),
    }
    if session.size == 1 and (believed := os.environ.get("WORLD_SIZE", "1")) != "1":
        session.warn(
            f"WORLD_SIZE is {believed}, but no MPI launcher started this process, so it runs "
            f"alone. For {believed} ranks: ddp run -n {believed} -- python ..."
        )
    os.environ.update({name: str(value) for name, value in facts.items()})
    os.environ.setdefault("MASTER_ADDR", session.hosts[0])
    if session.route.transport == "tcp" and session.route.devices:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, session.route.devices[0])
