"""Loads the installed libraries that the live rank has loaded, and nothing of the user's."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import os
import random
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from ddp_launch.standby.imports import Changes, Import, changes_since
from ddp_watchdog.model.gpu_kinds import DEVICE_TYPES

_FOLDERS = ("/site-packages/", "/dist-packages/")
_OURS = ("ddp", "ddp_launch", "ddp_watchdog")
_ALWAYS_LIBRARIES = ("torch", "numpy")  # even where they were built from source
_GENERATED = "_remote_module"  # torch writes such a module to a temporary folder as it loads
_STARTS_MPI = "mpi4py.MPI"


class UnsafeImportError(BaseException):
    """Loading a package would run the user's code, start MPI or CUDA, or draw random numbers.

    It is not an `Exception`, so that the library cannot catch it as a missing optional import.
    """

    def __init__(self, package: str) -> None:
        self.package = package


def package_of(name: str) -> str:
    return name.partition(".")[0]


def _published() -> set[str]:
    """Return the packages that came from an index. pip marks any other with its URL (PEP 610)."""

    def is_published(name: str) -> bool:
        found = importlib.metadata.distribution(name)
        by_conda = (found.read_text("INSTALLER") or "").strip() == "conda"
        return by_conda or found.read_text("direct_url.json") is None

    packages = importlib.metadata.packages_distributions().items()
    return {package for package, names in packages if all(n and is_published(n) for n in names)}


def divide(imports: Sequence[Import], program: str) -> tuple[list[Import], set[str]]:
    """Split the imports into the libraries' modules and the names of the user's packages.

    Python's own modules and ours are in neither. `program` is the module that `-m` runs, if any.
    """
    published = (_published() | {*_ALWAYS_LIBRARIES}) - {package_of(program)}
    pythons = (sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"))
    libraries = []
    users = set()
    for each in imports:
        package = package_of(each.name)
        installed = any(part in each.file for part in _FOLDERS)
        if package in _OURS or package.startswith(_GENERATED) or not each.file:
            continue
        if installed and package in published:
            if each.plain or package == "torch":
                libraries.append(each)
        elif installed or not each.file.startswith(pythons):
            users.add(package)
    return [each for each in libraries if package_of(each.name) not in users], users


class _Guard:
    """A finder that stops a library which imports what a standby may not."""

    def __init__(self, users: Collection[str]) -> None:
        self._users = users
        self.loading = ""

    def find_spec(self, name: str, *_: Any) -> None:
        # A library may also ask whether a module exists, which runs nothing.
        if (name in self._users or name == _STARTS_MPI) and _is_importing():
            raise UnsafeImportError(self.loading)


def _is_importing() -> bool:
    return sys._getframe(3).f_code.co_name != "find_spec"


def load(libraries: Sequence[Import], users: Collection[str], enough: Callable[[], bool]) -> None:
    """Import the libraries in the live rank's order, each in the environment that it had then.

    It stops early once `enough` returns true, and may raise `UnsafeImportError`.
    """
    guard = _Guard(users)
    sys.meta_path.insert(0, guard)
    try:
        for name, file, changes, _ in libraries:
            if enough():
                break
            # Most of mpi4py's modules import `_STARTS_MPI`. To try one would mean starting over,
            # and loading torch a second time.
            if name in sys.modules or package_of(name) == "mpi4py" or not _is_the_same(name, file):
                continue
            guard.loading = package_of(name)
            before = _random_states()
            with _environment(changes):
                try:
                    importlib.import_module(name)
                except (Exception, SystemExit):  # it may be half loaded
                    raise UnsafeImportError(guard.loading) from None
            gpus = [sys.modules.get(f"torch.{device_type}") for device_type in DEVICE_TYPES]
            drew = not before.items() <= _random_states().items()
            if drew or any(gpu and gpu.is_initialized() for gpu in gpus):
                raise UnsafeImportError(guard.loading)
    finally:
        sys.meta_path.remove(guard)


def _random_states() -> dict[str, object]:
    """Snapshot the random generators.

    A library that draws as it loads cannot be preloaded: normally it would draw after the seeding.
    """
    states: dict[str, object] = {"python": random.getstate()}
    if numpy := sys.modules.get("numpy.random"):
        _, words, place, *_ = numpy.get_state()
        states["numpy"] = words.tobytes(), place
    if torch := sys.modules.get("torch"):
        states["torch"] = bytes(torch.get_rng_state().tolist())
    return states


def _is_the_same(name: str, file: str) -> bool:
    """Whether we would load the module from the same file. The program may change `sys.path`."""
    parent = name.rpartition(".")[0]
    if parent and getattr(sys.modules.get(parent), "__path__", None) is None:
        return False
    with contextlib.suppress(ImportError, ValueError):
        return getattr(importlib.util.find_spec(name), "origin", None) == file
    return False


@contextlib.contextmanager
def _environment(changes: Changes) -> Iterator[None]:
    """Apply the program's changes to the environment during one import.

    Afterwards only the library's own changes remain, since the program will make its own again.
    """
    undoing = {name: os.environ.get(name) for name in changes}
    _change(changes)
    before = dict(os.environ)
    yield
    _change(undoing | changes_since(before))


def _change(changes: Changes) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
