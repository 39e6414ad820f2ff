"""Checks the arguments of `init_process_group` that a script has kept from PyTorch's."""

import re
from datetime import timedelta
from urllib.parse import parse_qsl, urlsplit

from ddp_watchdog.model.errors import UsageError

_REPLACED = re.compile(r"(\w+:)?(gloo|nccl|mpi|ucc|mpi4py|undefined)")


def require_known_backend(backend: object) -> None:
    """Raise unless it is None, or names a backend that ours can stand in for."""
    if backend and not all(map(_REPLACED.fullmatch, str(backend).lower().split(","))):
        raise UsageError(
            f"init_process_group cannot stand in for the backend {backend!r}.\n"
            'Give "gloo", "nccl" or none: it serves tensors on the CPU and on CUDA. '
            "A timeout goes by its name, as in timeout=timedelta(minutes=10)."
        )


def require_valid_timeout(timeout: object) -> None:
    if not (timeout is None or (isinstance(timeout, timedelta) and timeout > timedelta(0))):
        raise UsageError(f"timeout is {timeout!r}.\nGive a positive datetime.timedelta, or None.")


def require_place(
    rank: int, size: int, given_rank: int, given_size: int, init_method: str | None
) -> None:
    """Raise if the script gives a rank or a world size that is not the launcher's.

    Such a script would take the wrong share of the data.
    """
    in_url = dict(parse_qsl(urlsplit(init_method or "").query))
    for name, actual, given in (("world_size", size, given_size), ("rank", rank, given_rank)):
        believed = in_url.get(name, actual) if given in (-1, None) else given
        if str(believed) != str(actual):
            raise UsageError(
                f"init_process_group got {name}={believed}, but this is rank {rank} of {size}.\n"
                "Start one process for each rank, as with `ddp run -n 4 -- python train.py`, "
                "and leave out rank and world_size. Ranks that a script spawns cannot join."
            )
