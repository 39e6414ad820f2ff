"""`ddp watch` puts this folder on PYTHONPATH, so each Python of the job runs this as it starts.

Most of them are no ranks, and some lack mpi-ddp. So nothing of ours is imported until a process
shows itself to be a rank, and the syntax here is old enough for a cluster's system Python.
"""

import importlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# For each module, the one of ours whose `on_import` is called once it has been imported.
_HOOKS = {
    "mpi4py": "ddp_watchdog.recorders.mpi.loading",
    "torch.distributed.distributed_c10d": "ddp_watchdog.recorders.torch_distributed.loading",
    "torch.distributed.launcher.api": "ddp_watchdog.recorders.torch_distributed.restarts",
    "multiprocessing.process": "ddp_watchdog.recorders.torch_distributed.child_ranks",
}
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_WARNED = "DDP_WATCH_WARNED"
_YAMA = "/proc/sys/kernel/yama"


class _Finder:
    """Finds nothing itself. It lets the other finders look, and wraps the loader they give."""

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "ModuleSpec | None":
        if name in _HOOKS:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                spec = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
                if spec:
                    spec.loader = spec.loader and _Loader(spec.loader)  # type: ignore[assignment]
                    return spec
        return None


class _Loader:
    """Stands in for a module's loader until the module has run."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        assert module.__spec__
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        needed = module.__name__ != "multiprocessing.process"
        _call(_HOOKS[module.__name__], "on_import", module, warn=needed)


def _call(module: str, function: str, *arguments: object, warn: bool = True) -> None:
    try:
        getattr(importlib.import_module(module), function)(*arguments)
    except Exception as error:  # the program must run all the same
        first = all(os.environ.get(name, "0") == "0" for name in _RANK_VARIABLES)
        if warn and first and _WARNED not in os.environ:
            os.environ[_WARNED] = "1"
            print(
                f"ddp: warning: {sys.executable} cannot be watched ({error}).",
                "Install mpi-ddp for that Python." * isinstance(error, ImportError),
                file=sys.stderr,
            )


def _run_the_one_we_hide() -> None:
    """The user's or the system's own sitecustomize."""
    here, ours = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


def _permit_sampling() -> None:
    """Under Yama, a rank that hangs before it joins the job could otherwise not be read."""
    host, _, tracer = os.environ.get("DDP_TRACER", "").rpartition(":")
    if host == os.uname().nodename and tracer.isdecimal() and os.path.exists(_YAMA):
        import ctypes

        ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(int(tracer)), 0, 0, 0)  # PR_SET_PTRACER


def _is_spawned() -> bool:
    return "--multiprocessing-fork" in getattr(sys, "orig_argv", ())


def _start() -> None:
    sys.meta_path.insert(0, _Finder())
    for name in _HOOKS.keys() & sys.modules.keys():  # imported by a .pth file
        _call(_HOOKS[name], "on_import", sys.modules[name], warn=False)
    try:
        _run_the_one_we_hide()
    finally:
        in_a_rank = os.environ.get("DDP_WATCHED_PID") not in (None, str(os.getpid()))
        if "TORCHELASTIC_RUN_ID" in os.environ and not in_a_rank:
            _call(
                "ddp_watchdog.recorders.torch_distributed.enrolment", "enrol_if_torchrun_started_us"
            )
        elif any(name in os.environ for name in _RANK_VARIABLES) or _is_spawned():
            _permit_sampling()


if __name__ == "sitecustomize":
    _start()
