"""Runs a user's program in this process, as `python` would."""

import builtins
import io
import os
import runpy
import sys
import types
import zipfile
from importlib.machinery import SourceFileLoader


def run_program(arguments: list[str]) -> None:
    """SCRIPT or -m MODULE, and its arguments. For a module that `python -m` has started."""
    if arguments[0] == "-m":
        sys.argv = ["-m", *arguments[2:]]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        _run_script(arguments[0])


def _run_script(path: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]  # the working directory, which `-m` put there
    if os.path.isdir(path) or zipfile.is_zipfile(path):
        runpy.run_path(path, run_name="__main__")
        return
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    path = os.path.abspath(path)
    with io.open_code(path) as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    # Not runpy, which takes __main__ away again before threads and exit handlers have run.
    program = types.ModuleType("__main__")
    vars(program).update(
        __file__=path,
        __cached__=None,
        __builtins__=builtins,
        __loader__=SourceFileLoader("__main__", path),
    )
    sys.modules["ddp_starter"], sys.modules["__main__"] = sys.modules["__main__"], program
    exec(code, vars(program))
