"""Takes hold of mpi4py.MPI at the moment that the program imports it, and no sooner.

The program may set `mpi4py.rc` first, and the import itself usually runs MPI_Init.
"""

import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ddp_launch.startup import Startup
from ddp_launch.transport.vendors import library_version

_NAME = "mpi4py.MPI"


def watch_mpi_when_imported(startup: Startup) -> None:
    startup.intercepts = True
    sys.meta_path.insert(0, _Importer(startup))


class _Importer:
    """A finder and loader that hands the real work to the usual ones."""

    def __init__(self, startup: Startup) -> None:
        self._startup, self._watchdog = startup, startup.watchdog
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
        with self._startup.starting_mpi(self._library) if starts else contextlib.nullcontext():
            self._loader.exec_module(module)
        self._intercept_if_started(module)
        sys.meta_path.remove(self)
        for name in ("Init", "Init_thread"):
            setattr(module, name, self._watch_init(module, getattr(module, name)))
        setattr(module, "Finalize", self._watch_finalize(module.Finalize))  # noqa: B010

    def _intercept_if_started(self, mpi: ModuleType) -> None:
        if mpi.Is_initialized():
            from ddp_recorders.mpi.interception import intercept

            intercept(self._watchdog)

    def _watch_init(self, mpi: ModuleType, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def init(*args: Any, **kwargs: Any) -> Any:
            with self._startup.starting_mpi(self._library):
                result = original(*args, **kwargs)
            self._intercept_if_started(mpi)
            return result

        return init

    def _watch_finalize(self, original: Callable[[], None]) -> Callable[[], None]:
        @functools.wraps(original)
        def finalize() -> None:
            self._watchdog.journal.mark_finalising()
            original()

        return finalize
