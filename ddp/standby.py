"""A rank of the next attempt: it runs the program as far as its imports go, and waits there.

Nothing is imported on the program's behalf and out of its order, because a variable that it sets
before an import would then come too late, and the restart would compute something else.
"""

import ast
import contextlib
import gc
import importlib
import os
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import Any

from ddp_launch.python_programs import run_program
from ddp_launch.settings import RESTARTS, STANDBY_NAME
from ddp_watchdog.peers.helper_link import call_helper
from ddp_watchdog.system.processes import Process, name_this_process

# An import can start MPI or CUDA too. These are the first steps towards either.
_TOO_FAR = {
    "<module>": "/mpi4py/__init__.py",
    "_settings_from_variables": "/ddp/session.py",
    "_lazy_init": "/torch/cuda/__init__.py",
    "is_available": "/torch/cuda/__init__.py",
}
_SETTINGS = ("os.environ", "sys.path", "warnings.")


def first_line_of_work(source: bytes) -> int:
    """Of the first statement that does more than import, define, or prepare for an import."""
    work = (statement for statement in ast.parse(source).body if not _only_prepares(statement))
    return next((statement.lineno for statement in work), 1)


def _only_prepares(node: ast.AST) -> bool:
    if isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.Pass):
        return True
    if isinstance(node, ast.Try | ast.ExceptHandler):
        blocks = ("body", "handlers", "orelse", "finalbody")
        return all(_only_prepares(child) for name in blocks for child in getattr(node, name, ()))
    if isinstance(node, ast.Expr | ast.Assign):
        return isinstance(node.value, ast.Constant) or ast.unparse(node).startswith(_SETTINGS)
    return False


class Gate:
    """Holds the program back, until the host's helper lets it go or tells it to leave."""

    def __init__(self, is_trainer: bool) -> None:
        self._is_trainer, self._name = is_trainer, Process.of(os.getpid()).name
        self._released = threading.Event()
        self._line = 0
        name_this_process(STANDBY_NAME)
        threading.Thread(target=self._listen, name="ddp-standby", daemon=True).start()

    def _listen(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            if call_helper("wait", os.environ[RESTARTS], deadline_s=None):
                return self._released.set()
        os._exit(0)

    def on_call(self, frame: FrameType, *_: object) -> Any:
        """For `sys.settrace`, which leaves the program's code and its stack as they are."""
        name = frame.f_code.co_name
        if name not in _TOO_FAR:
            return None
        if frame.f_code.co_filename.endswith(_TOO_FAR[name]):
            self._wait()
        elif name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            self._line = 1
            with contextlib.suppress(OSError, SyntaxError, ValueError):
                self._line = first_line_of_work(Path(frame.f_code.co_filename).read_bytes())
            return self._on_line
        return None

    def _on_line(self, frame: FrameType, *_: object) -> Any:
        if frame.f_lineno >= self._line:
            self._import_what_comes_later()
            self._wait()
        return self._on_line

    def _import_what_comes_later(self) -> None:
        if self._is_trainer:
            importlib.import_module("ddp.mpi_library").load_mpi()  # which does not start it
            importlib.import_module("ddp.train.preparation")
        importlib.import_module("ddp.session")
        if "torch" in sys.modules:
            importlib.import_module("torch._dynamo")  # every optimizer does, at great cost

    def _wait(self) -> None:
        sys.settrace(None)
        gc.freeze()  # the imports' objects last, and would be scanned again and again
        gc.enable()
        self._released.wait()
        name_this_process(self._name)


if __name__ == "__main__":
    gc.disable()
    sys.settrace(Gate(is_trainer=sys.argv[1:3] == ["-m", "ddp.train"]).on_call)
    run_program(sys.argv[1:])
