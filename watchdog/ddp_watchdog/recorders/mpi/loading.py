"""Takes hold of mpi4py.MPI at the moment that the program imports it, and no sooner.

The program may set `mpi4py.rc` first, and the import itself usually runs MPI_Init.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any

from ddp_watchdog.launch.launcher import detect_launch
from ddp_watchdog.launch.settings import WATCH, resolve_settings
from ddp_watchdog.launch.support import why_too_old
from ddp_watchdog.rank.registration import register_rank
from ddp_watchdog.rank.watchdog import Watchdog

# This is entered around MPI_Init, with the path of mpi4py's extension. It gives the watchdog that
# is to record the program's calls, or None if they are to be left alone.
StartingMpi = Callable[[str], AbstractContextManager[Watchdog | None]]


def choose_handler() -> Callable[..., None] | None:
    """Return the handler for the import of mpi4py.MPI under `ddp watch`, if it needs one."""
    is_watched_already = Watchdog.running and Watchdog.running.intercepts_mpi
    if is_watched_already or why_too_old(Path(sys.modules["mpi4py"].__path__[0])):
        return None
    return functools.partial(load_watched, _becoming_a_rank) if detect_launch().launcher else None


@contextlib.contextmanager
def _becoming_a_rank(extension: str) -> Iterator[Watchdog | None]:
    """Start the watchdog, since under `ddp watch` a process is a rank only once it starts MPI."""
    launch = detect_launch()
    has_another_number = Watchdog.running and Watchdog.running.job != launch.job  # from torchrun
    if has_another_number or "ddp.mpi_library" in sys.modules:  # our library has its own start
        yield None
        return
    watchdog = Watchdog.for_mpi(launch.job, register_rank(launch, resolve_settings()))
    watchdog.intercepts_mpi = True
    with watchdog.starting_mpi():
        yield watchdog


def load_watched(starting: StartingMpi, mpi: ModuleType, run: Callable[[ModuleType], None]) -> None:
    """Run the module mpi4py.MPI, and record its calls from the moment that MPI starts."""
    # The variable overrules the attribute, and mpi4py alone knows how to read it.
    may_start = sys.modules["mpi4py"].rc.initialize or "MPI4PY_RC_INITIALIZE" in os.environ
    (_watch_start(starting, mpi, run) if may_start else run)(mpi)
    for name in ("Init", "Init_thread"):
        setattr(mpi, name, _watch_start(starting, mpi, getattr(mpi, name)))
    setattr(mpi, "Finalize", _watch_finalize(mpi.Finalize))  # noqa: B010


def _watch_start(
    starting: StartingMpi, mpi: ModuleType, original: Callable[..., Any]
) -> Callable[..., Any]:
    @functools.wraps(original)
    def start(*args: Any, **kwargs: Any) -> Any:
        with starting(mpi.__file__ or "") as watchdog:
            result = original(*args, **kwargs)
        if watchdog and mpi.Is_initialized() and not _is_alone(mpi, watchdog):
            from ddp_watchdog.recorders.mpi.interception import intercept

            intercept(watchdog)
        return result

    return start


def _is_alone(mpi: ModuleType, watchdog: Watchdog) -> bool:
    """Under an srun without --mpi each task is alone, and a library may merely import mpi4py."""
    return WATCH in os.environ and mpi.COMM_WORLD.size < watchdog.identity.size


def _watch_finalize(original: Callable[[], None]) -> Callable[[], None]:
    @functools.wraps(original)
    def finalize() -> None:
        running = Watchdog.running
        if running and running.intercepts_mpi:
            running.note_leaving()
        with running.journal.tearing_down() if running else contextlib.nullcontext():
            original()

    return finalize
