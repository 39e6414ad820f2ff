"""Data-parallel PyTorch training over MPI that never hangs silently.

Importing this package neither imports torch nor starts MPI.
"""

import atexit
import importlib
from typing import TYPE_CHECKING, Any

from ddp.lone_copies import warn_if_never_joined

if TYPE_CHECKING:
    from ddp.checkpoint.checkpoints import Checkpoints
    from ddp.comm.communicator import Communicator
    from ddp.data.loader import Batch, DataLoader
    from ddp.session import init, phase
    from ddp.sync.batch_norm import SyncBatchNorm
    from ddp.sync.sharded import ShardedOptimizer
    from ddp.sync.wrapper import DistributedDataParallel
    from ddp_watchdog.model.errors import DdpError, MismatchError, UsageError

__all__ = [
    "Batch",
    "Checkpoints",
    "Communicator",
    "DataLoader",
    "DdpError",
    "DistributedDataParallel",
    "MismatchError",
    "ShardedOptimizer",
    "SyncBatchNorm",
    "UsageError",
    "init",
    "phase",
]

_HOMES = {
    **dict.fromkeys(["DdpError", "MismatchError", "UsageError"], "ddp_watchdog.model.errors"),
    **dict.fromkeys(["init", "phase"], "ddp.session"),
    **dict.fromkeys(["Batch", "DataLoader"], "ddp.data.loader"),
    "Checkpoints": "ddp.checkpoint.checkpoints",
    "Communicator": "ddp.comm.communicator",
    "DistributedDataParallel": "ddp.sync.wrapper",
    "ShardedOptimizer": "ddp.sync.sharded",
    "SyncBatchNorm": "ddp.sync.batch_norm",
}
_SUBPACKAGES = ("horovod", "torch_backend")
_WITHOUT_MPI = ("ddp.session", "ddp_watchdog.model.errors")

atexit.register(warn_if_never_joined)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"ddp.{name}")
    if name == "__version__":
        return importlib.import_module("ddp_watchdog").__version__
    if name not in _HOMES:
        raise AttributeError(f"module 'ddp' has no attribute {name!r}")
    if _HOMES[name] not in _WITHOUT_MPI:
        importlib.import_module("ddp.session").start_as_an_import_would()
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
