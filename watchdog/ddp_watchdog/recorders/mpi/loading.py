"""Takes hold of mpi4py.MPI at the moment that the program imports it, and no sooner.

The program may set `mpi4py.rc` first, and the import itself usually runs MPI_Init.
"""

import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ddp_launch.startup import Startup, begin_attempt
from ddp_launch.transport.arrangement import unarranged
from ddp_launch.transport.vendors import library_version
from ddp_watchdog.launch.launcher import detect_launch
from ddp_watchdog.launch.settings import WATCH, resolve_settings
from ddp_watchdog.rank.watchdog import Watchdog

_NAME = "mpi4py.MPI"


def watch_mpi_when_imported(startup: Startup) -> None:
    startup.intercepts = True
    sys.meta_path.insert(0, _Importer(lambda: startup))


def on_import(mpi4py: ModuleType) -> None:
    """Under `ddp watch`, a process becomes a rank only when it starts MPI."""
    if detect_launch().launcher and not Startup.current:
        sys.meta_path.insert(0, _Importer(_begin))


def _begin() -> Startup | None:
    """None where our library starts MPI, or in a rank that torchrun has given another number."""
    launch, running = detect_launch(), Watchdog.running
    if "ddp.mpi_library" in sys.modules or (running and running.job != launch.job):
        return None
    settings = resolve_settings()
    if launch.rank == 0:
        begin_attempt(settings.run_dir)
    startup = Startup(settings, unarranged(settings))
    startup.intercepts = True
    return startup


class _Importer:
    """A finder and loader that hands the real work to the usual ones."""

    def __init__(self, begin: Callable[[], Startup | None]) -> None:
        self._begin = functools.cache(begin)
        self._searching = False
        self._loader: Any = None

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != _NAME or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec:
            self._loader, spec.loader = spec.loader, self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        spec.loader = self._loader
        try:
            module: ModuleType = self._loader.create_module(spec)
        finally:
            spec.loader = self  # type: ignore[assignment]
        return module

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__spec__.loader = module.__loader__ = self._loader
        self._library = library_version(module.__spec__.origin or "")
        # The variable overrules the attribute, and mpi4py alone knows how to read it.
        starts = sys.modules["mpi4py"].rc.initialize or "MPI4PY_RC_INITIALIZE" in os.environ
        with self._starting_mpi(module) if starts else contextlib.nullcontext():
            self._loader.exec_module(module)
        sys.meta_path.remove(self)
        for name in ("Init", "Init_thread"):
            setattr(module, name, self._watch_init(module, getattr(module, name)))
        setattr(module, "Finalize", _watch_finalize(module.Finalize))  # noqa: B010

    def _watch_init(self, mpi: ModuleType, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def init(*args: Any, **kwargs: Any) -> Any:
            with self._starting_mpi(mpi):
                return original(*args, **kwargs)

        return init

    @contextlib.contextmanager
    def _starting_mpi(self, mpi: ModuleType) -> Iterator[None]:
        if not (startup := self._begin()):
            yield
            return
        with startup.starting_mpi(self._library):
            yield
        if not mpi.Is_initialized():
            return
        if WATCH in os.environ and mpi.COMM_WORLD.size < startup.watchdog.identity.size:
            # Under an srun without --mpi, each is alone. Some library may merely have imported it.
            return
        from ddp_watchdog.recorders.mpi.interception import intercept

        intercept(startup.watchdog)


def _watch_finalize(original: Callable[[], None]) -> Callable[[], None]:
    @functools.wraps(original)
    def finalize() -> None:
        if Startup.current and Startup.current.intercepts:
            Startup.current.watchdog.note_leaving()
        running = Watchdog.running
        with running.journal.tearing_down() if running else contextlib.nullcontext():
            original()

    return finalize
