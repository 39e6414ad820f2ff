"""Starting, and the questions about the job and the build."""

import torch

from ddp.comm.background import threads_may_call_mpi
from ddp.horovod.negotiation import Negotiator
from ddp.session import Session, current_session
from ddp_watchdog.model.errors import UsageError


class Unsupported(UsageError, AttributeError):
    """Also an AttributeError, so that `hasattr` can ask."""

    def __init__(self, feature: str, instead: str) -> None:
        super().__init__(f"ddp.horovod does not support {feature}.\n{instead}")


class NotInitialised(UsageError, ValueError):
    """Horovod raises ValueError."""


global_process_set = object()
_negotiator: Negotiator | None = None


def init(comm: object = None, process_sets: object = None) -> None:
    global _negotiator
    if comm is not None or process_sets:
        raise Unsupported("init(comm) or process sets", "Use subgroups of ddp.torch_backend.")
    _negotiator = _negotiator or Negotiator(current_session().world)


def shutdown() -> None:
    global _negotiator
    _negotiator = None


def is_initialized() -> bool:
    return _negotiator is not None


def negotiator(process_set: object = global_process_set) -> Negotiator:
    if process_set is not global_process_set:
        raise Unsupported("process sets", "Use subgroups of ddp.torch_backend.")
    if not _negotiator:
        raise NotInitialised("Horovod has not been initialized.\nCall hvd.init() first.")
    return _negotiator


def _session() -> Session:
    negotiator()
    return current_session()


def rank() -> int:
    return _session().rank


def size() -> int:
    return _session().size


def local_rank() -> int:
    return _session().local_rank


def local_size() -> int:
    return len(_session().local_ranks)


def _counterparts() -> list[int]:
    """The ranks that have this local rank."""
    return [ranks[local_rank()] for ranks in _session().world.hosts if len(ranks) > local_rank()]


def cross_rank() -> int:
    return _counterparts().index(rank())


def cross_size() -> int:
    return len(_counterparts())


def is_homogeneous() -> bool:
    return len(set(map(len, _session().world.hosts))) == 1


def mpi_threads_supported() -> bool:
    negotiator()
    return threads_may_call_mpi()


def mpi_built() -> bool:
    return True


def cuda_built() -> bool:
    return torch.version.cuda is not None


def _absent() -> bool:
    return False


mpi_enabled = mpi_built
gloo_built = gloo_enabled = nccl_built = ddl_built = ccl_built = rocm_built = _absent
