"""Makes the backend known to torch.distributed, and starts its default group."""

import itertools
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ddp.session import Session
from ddp.torch_backend.process_group import NAME, MpiProcessGroup
from ddp.torch_backend.store import LazyFileStore
from ddp_recorders.torch_distributed.recorder import Recorder
from ddp_watchdog.model.errors import UsageError

# Before it, torch lets go of a handle written in Python, and then waits for it for ever.
_OLDEST_TORCH = "2.7"

_starts = itertools.count(1)
_stores: list[LazyFileStore] = []  # torch keeps only their C++ halves alive


def start(session: Session, timeout: timedelta | None) -> None:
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
    if timeout is not None and not (isinstance(timeout, timedelta) and timeout > timedelta(0)):
        raise UsageError(f"timeout is {timeout!r}.\nGive a positive datetime.timedelta, or None.")
    number, world, watchdog = next(_starts), session.world, session.watchdog
    if timeout and 0 < watchdog.identity.hang_timeout_s < timeout.total_seconds():
        watchdog.correct(hang_timeout_s=timeout.total_seconds())

    def create(options: Any, _: object) -> MpiProcessGroup:
        ranks = options.global_ranks_in_group
        name = f"group {options.group_id[:12]}" if ranks else "default group"
        name += f" ({number})" * (number > 1)
        group = world.subgroup(name, ranks) if ranks else world.duplicate(name)
        # torch fills in its default where the program gave none.
        own = options.timeout if options.timeout != dist.default_pg_timeout else timeout
        return MpiProcessGroup(group, own.total_seconds() if own else None)

    _describe_job(session)
    Recorder.of(watchdog).groups.begin_anew()  # for any groups on Gloo or NCCL
    dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu", "cuda"])
    folder = watchdog.scratch if len(session.hosts) == 1 else watchdog.identity.job_folder
    folder = world.exchange(str(folder), "store")[0]
    _stores.append(LazyFileStore(Path(folder, f"store-{number}")))
    dist.init_process_group(
        NAME, store=_stores[-1], rank=world.rank, world_size=world.size, timeout=timeout
    )


def _describe_job(session: Session) -> None:
    """In the variables that torchrun would have set, which other libraries read."""
    facts = {
        "RANK": session.rank,
        "WORLD_SIZE": session.size,
        "LOCAL_RANK": session.local_rank,
        "LOCAL_WORLD_SIZE": len(session.local_ranks),
        "GROUP_RANK": list(session.world.hosts).index(session.local_ranks),
    }
    os.environ.update({name: str(value) for name, value in facts.items()})
    os.environ.setdefault("MASTER_ADDR", session.hosts[0])
    if session.route.transport == "tcp" and session.route.devices:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, session.route.devices[0])
