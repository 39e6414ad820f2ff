"""Runs a module in an isolated Python: python -I start_module.py FOLDERS MODULE [ARGUMENTS]

Such a Python ignores PYTHONPATH and the user's own packages, which is where the watchdog may be
installed. FOLDERS lists those places, beginning with the one that holds this package.
"""

import importlib
import os
import runpy
import sys


def main() -> None:
    folders = sys.argv.pop(1).split(os.pathsep)
    module = sys.argv.pop(1)
    # This copy of our package must be the one to run, but nothing beside it may hide a module.
    sys.path.insert(0, folders[0])
    importlib.import_module("ddp_watchdog")
    sys.path[:] = [*sys.path[1:], *folders]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
