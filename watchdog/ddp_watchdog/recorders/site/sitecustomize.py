"""`ddp watch` puts this folder on PYTHONPATH, so each Python of the job runs this as it starts.

Most of those processes are no ranks. So nothing else of ours is imported until one loads a library
that we watch, and the syntax here is old enough for a cluster's system Python.
"""

import importlib
import os
import sys
from importlib.machinery import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    # It is given a new module and the function that runs the module's code, and must call that.
    Handler = Callable[[ModuleType, Callable[[ModuleType], None]], None]

# For each module, the recorder whose `on_import` is called once that module has run.
_RECORDERS = {
    "torch.distributed.distributed_c10d": "torch_distributed.loading",
    "torch.distributed.launcher.api": "torch_distributed.restarts",
    "multiprocessing.process": "torch_distributed.child_ranks",
}
_OLDEST_PYTHON = (3, 10)
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_WARNED = "DDP_WATCH_WARNED"
_YAMA = "/proc/sys/kernel/yama"
_PR_SET_PTRACER = 0x59616D61


class ImportHook:
    """A finder for `sys.meta_path` that lets handlers run around the import of some modules."""

    def __init__(self, handlers: "Mapping[str, Handler]") -> None:
        self._handlers = handlers

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "ModuleSpec | None":
        """Let the other finders look for the module, and wrap the loader that they give."""
        if name in self._handlers:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                spec: Any = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
                if spec:
                    spec.loader = spec.loader and _Loader(spec.loader, self._handlers[name])
                    return spec  # type: ignore[no-any-return]
        return None


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: "Any", handler: "Handler") -> None:
        self._loader = loader
        self._handler = handler

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def create_module(self, spec: "Any") -> "Any":
        # An extension module may keep the loader that it finds in its spec.
        wrapper, spec.loader = spec.loader, self._loader
        try:
            return self._loader.create_module(spec)
        finally:
            spec.loader = wrapper

    def exec_module(self, module: "ModuleType") -> None:
        assert module.__spec__
        module.__spec__.loader = module.__loader__ = self._loader
        self._handler(module, self._loader.exec_module)


def _import_our_package() -> None:
    """Load it from where this file lies, unless the job's environment has a copy of its own.

    Our folder is not added to `sys.path`, where its other packages could hide those of the job.
    """
    from importlib import util

    if "ddp_watchdog" not in sys.modules and not util.find_spec("ddp_watchdog"):
        folder = os.path.normpath(os.path.join(__file__, "../../../.."))
        spec: Any = PathFinder.find_spec("ddp_watchdog", [folder])
        package = sys.modules["ddp_watchdog"] = util.module_from_spec(spec)
        spec.loader.exec_module(package)


def _call(recorder: str, function: str, *arguments: object) -> "Any":
    """Call a function of a recorder. If that fails, warn and return None: the job must run on."""
    try:
        _import_our_package()
        module = importlib.import_module("ddp_watchdog.recorders." + recorder)
        return getattr(module, function)(*arguments)
    except Exception as error:
        is_first_rank = all(os.environ.get(name, "0") == "0" for name in _RANK_VARIABLES)
        if is_first_rank and _WARNED not in os.environ:
            os.environ[_WARNED] = "1"
            print(f"ddp: warning: {sys.executable} keeps no journal: {error}", file=sys.stderr)
        return None


def _run_and_tell_recorder(module: "ModuleType", run: "Callable[[ModuleType], None]") -> None:
    run(module)
    _call(_RECORDERS[module.__name__], "on_import", module)


def _run_mpi4py(module: "ModuleType", run: "Callable[[ModuleType], None]") -> None:
    """Running this module usually starts MPI, so its recorder has to come first."""
    handler = _call("mpi.loading", "choose_handler")
    if handler:
        handler(module, run)
    else:
        run(module)


def _run_hidden_sitecustomize() -> None:
    """Run the user's or the system's own sitecustomize, which this file has taken the place of."""
    here = os.path.dirname(__file__)
    ours = sys.modules.pop(__name__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


def _permit_sampling() -> None:
    """Let `ddp watch` read this process under Yama, in case it hangs before it joins the job."""
    host, _, tracer = os.environ.get("DDP_TRACER", "").rpartition(":")
    if host == os.uname().nodename and tracer.isdecimal() and os.path.exists(_YAMA):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(int(tracer)), 0, 0, 0)


def _start() -> None:
    handlers = dict.fromkeys(_RECORDERS, _run_and_tell_recorder)
    handlers["mpi4py.MPI"] = _run_mpi4py
    sys.meta_path.insert(0, ImportHook(handlers))
    for name in _RECORDERS.keys() & sys.modules.keys():  # a .pth file has imported it
        _call(_RECORDERS[name], "on_import", sys.modules[name])
    try:
        _run_hidden_sitecustomize()
    finally:
        is_child_of_a_rank = os.environ.get("DDP_WATCHED_PID") not in (None, str(os.getpid()))
        is_spawned = "--multiprocessing-fork" in sys.orig_argv
        if "TORCHELASTIC_RUN_ID" in os.environ and not is_child_of_a_rank:
            _call("torch_distributed.registration", "register_if_torchrun_started_us")
        if is_spawned or any(name in os.environ for name in _RANK_VARIABLES):
            _permit_sampling()


if __name__ == "sitecustomize" and sys.version_info >= _OLDEST_PYTHON:
    _start()
elif __name__ == "sitecustomize":
    _run_hidden_sitecustomize()
