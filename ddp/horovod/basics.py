"""Starts and stops Horovod, and answers questions about the job and the build."""

from collections.abc import Iterable

import torch

from ddp.comm.core.background import threads_may_call_mpi
from ddp.horovod import process_sets as sets
from ddp.horovod.errors import BadValue, Unsupported
from ddp.horovod.process_sets import ProcessSet, require_initialized
from ddp.session import Session, current_session


def init(comm: object = None, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Start Horovod. Sets can always be added later, so `process_sets="dynamic"` does nothing."""
    if comm is not None:
        raise Unsupported("init(comm)", "Start all ranks, and give init(process_sets=[...]).")
    is_dynamic = isinstance(process_sets, str) and process_sets.lower() == "dynamic"
    if process_sets is None or is_dynamic:
        process_sets = []
    if isinstance(process_sets, str) or not isinstance(process_sets, Iterable):
        raise BadValue(
            f'process_sets is {process_sets!r}.\nGive a list of hvd.ProcessSet, or "dynamic".'
        )
    sets.start(process_sets)


def shutdown() -> None:
    sets.stop()


def _session() -> Session:
    require_initialized()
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
    """List the ranks, one on each host, that have the same local rank as this one."""
    return [ranks[local_rank()] for ranks in _session().ranks_by_host if len(ranks) > local_rank()]


def cross_rank() -> int:
    return _counterparts().index(rank())


def cross_size() -> int:
    return len(_counterparts())


def is_homogeneous() -> bool:
    return len(set(map(len, _session().ranks_by_host))) == 1


def mpi_threads_supported() -> bool:
    require_initialized()
    return threads_may_call_mpi()


def mpi_built() -> bool:
    return True


def cuda_built() -> bool:
    return torch.version.cuda is not None


def _not_built() -> bool:
    return False


mpi_enabled = mpi_built
gloo_built = gloo_enabled = nccl_built = ddl_built = ccl_built = rocm_built = _not_built
