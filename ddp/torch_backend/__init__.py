"""A torch.distributed backend over mpi4py, whose calls are checked and watched."""

from datetime import timedelta
from typing import Any

__all__ = ["init_process_group"]


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: Any = None,
    group_name: str = "",
    pg_options: Any = None,
    device_id: Any = None,
) -> None:
    """Call it in place of `torch.distributed.init_process_group`, with the same arguments.

    `timeout` replaces the hang timeout for waits in the groups.
    `rank` and `world_size` must be the launcher's. Groups on Gloo or NCCL meet through `store`.
    The others choose a library and an address, for which MPI has no need.
    """
    from ddp.session import current_session

    session = current_session()  # before anything imports MPI
    from ddp.torch_backend.arguments import (
        require_known_backend,
        require_place,
        require_valid_timeout,
    )
    from ddp.torch_backend.registration import start

    require_known_backend(backend)
    require_valid_timeout(timeout)
    require_place(session.rank, session.size, rank, world_size, init_method)
    start(session, timeout, store)
