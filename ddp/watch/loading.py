"""Takes hold of mpi4py.MPI at the moment that the program imports it, and no sooner.

The program may set `mpi4py.rc` first, and the import itself usually runs MPI_Init.
"""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ddp_launch.transport.arrangement import apply
from ddp_launch.transport.vendors import Wiring, library_version
from ddp_watchdog.journal import layout as at
from ddp_watchdog.journal.writer import describe
from ddp_watchdog.model.evidence import Kind
from ddp_watchdog.rank.watchdog import Watchdog

_NAME = "mpi4py.MPI"


def watch_mpi_when_imported(watchdog: Watchdog, wiring: Wiring) -> None:
    sys.meta_path.insert(0, _Importer(watchdog, wiring))


class _Importer:
    """A finder and loader that hands the real work to the usual ones."""

    def __init__(self, watchdog: Watchdog, wiring: Wiring) -> None:
        self._watchdog, self._wiring = watchdog, wiring
        self._startup = watchdog.journal.open_channel("startup")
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
        if self._wiring.route.networked:
            library = library_version(module.__spec__.origin or "")
            self._watchdog.correct(route=apply(self._wiring, library))
        with self._starting(module):
            self._loader.exec_module(module)
        sys.meta_path.remove(self)
        for name in ("Init", "Init_thread"):
            setattr(module, name, self._watch_init(module, getattr(module, name)))
        setattr(module, "Finalize", self._watch_finalize(module.Finalize))  # noqa: B010

    @contextlib.contextmanager
    def _starting(self, mpi: ModuleType) -> Iterator[None]:
        lane, words = self._watchdog.journal.lane(), self._startup.words
        nested, already = lane.open, words[at.COMPLETED]
        if not nested and not already:
            words[at.ENTERED] = 1
            lane.begin(describe(Kind.CHECKED, "init"), self._startup.index, 1)
        try:
            yield
        finally:
            if not nested and not already:
                lane.end()
        words[at.ENTERED] = words[at.COMPLETED] = mpi.Is_initialized()
        if mpi.Is_initialized() and not already:
            from ddp.watch.interception import intercept

            intercept(self._watchdog)

    def _watch_init(self, mpi: ModuleType, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def init(*args: Any, **kwargs: Any) -> Any:
            with self._starting(mpi):
                return original(*args, **kwargs)

        return init

    def _watch_finalize(self, original: Callable[[], None]) -> Callable[[], None]:
        @functools.wraps(original)
        def finalize() -> None:
            self._watchdog.journal.mark_finalising()
            original()

        return finalize
