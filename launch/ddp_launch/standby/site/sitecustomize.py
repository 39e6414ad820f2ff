"""`ddp run` puts this folder first on a rank's PYTHONPATH, so Python runs this as it starts.

That is before Python has opened the user's program, or put its folder on `sys.path`. The
syntax here is old enough for a cluster's system Python.
"""

import importlib
import os
import sys


def _start() -> None:
    if os.environ["DDP_STANDBY_ROLE"] == "probe":  # it asks only whether this file is run
        os._exit(0)
    here = os.path.dirname(__file__)
    sys.path.remove(here)
    # The program and its children see the environment that the user gave.
    rest = os.environ.pop("PYTHONPATH").partition(os.pathsep)[2]
    if rest:
        os.environ["PYTHONPATH"] = rest
    try:
        from ddp_launch.standby.rank import begin
    except Exception:  # a Python without mpi-ddp cannot wait, and must not run beside the job
        if os.environ.pop("DDP_STANDBY_ROLE") != "live":
            os._exit(0)
    else:
        begin(here)


def _run_the_one_we_hide() -> None:
    """Run the environment's own `sitecustomize`, which this one shadows."""
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _start()
    _run_the_one_we_hide()
