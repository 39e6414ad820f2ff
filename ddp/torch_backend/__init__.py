"""A torch.distributed backend over mpi4py, whose calls are checked and watched."""

from datetime import timedelta

__all__ = ["init_process_group"]


def init_process_group(timeout: timedelta | None = None) -> None:
    """Call it in place of `torch.distributed.init_process_group`.

    `timeout` replaces the hang timeout for waits in torch.distributed's calls.
    """
    from ddp.session import current_session

    session = current_session()  # before anything imports MPI
    from ddp.torch_backend.registration import start

    start(session, timeout)
