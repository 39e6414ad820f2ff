"""Runs the watchdog's modules on the Python that it is installed for.

A watched job may have any Python, with none of our dependencies. So `ddp watch` tells the ranks
where its own is, and they start the sentinel with that one.
"""

import importlib.util
import os
import sys
from pathlib import Path

PYTHON = "DDP_PYTHON"
PYTHON_PATH = "DDP_PYTHON_PATH"  # the folder that holds our package, and those of our dependencies
_OUR_FOLDER = str(Path(__file__).absolute().parents[2])
_START_SCRIPT = str(Path(__file__).absolute().with_name("start_module.py"))
_OTHER_PACKAGES = ("msgspec", "psutil", "ddp_launch")


def own_python_variables() -> dict[str, str]:
    """Return the variables that lead a rank to the watchdog's Python."""
    given = {name: os.environ.get(name, "") for name in (PYTHON, PYTHON_PATH)}
    # A job that has a copy of mpi-ddp keeps to that one, whose version may differ from ours.
    if given[PYTHON] and given[PYTHON_PATH].partition(os.pathsep)[0] == _OUR_FOLDER:
        return given
    specs = map(importlib.util.find_spec, _OTHER_PACKAGES)
    others = [str(Path(spec.origin).parents[1]) for spec in specs if spec and spec.origin]
    folders = dict.fromkeys([_OUR_FOLDER, *others])
    return {PYTHON: sys.executable, PYTHON_PATH: os.pathsep.join(folders)}


def own_python_command(module: str, *arguments: object) -> list[str]:
    """Return the command that runs one of our modules.

    It is isolated, so neither the job's PYTHONPATH nor its working folder can replace a module.
    """
    variables = own_python_variables()
    start = [variables[PYTHON], "-I", _START_SCRIPT, variables[PYTHON_PATH]]
    return [*start, module, *map(str, arguments)]
