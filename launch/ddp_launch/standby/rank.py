"""A rank of a job with a standby, before Python opens its program. A standby's rank waits here."""

import contextlib
import gc
import importlib
import json
import os
import sys
import threading

from ddp_launch.standby.imports import Import, ImportLog, ask_the_live_rank
from ddp_watchdog.launch.settings import RESTARTS, STANDBY_NAME, STANDBY_ROLE
from ddp_watchdog.peers.helper_link import call_helper

_LEFT_TO_LOAD = "DDP_STANDBY_IMPORTS"  # a descriptor, for a standby that has had to start over


def begin(site_folder: str) -> None:
    """Start to log imports and, in a standby, wait. Return when the program is to run."""
    role = os.environ.pop(STANDBY_ROLE)
    handed_on = os.environ.pop(_LEFT_TO_LOAD, None)
    log = ImportLog()
    if role != "live":
        try:
            _stand_by(site_folder, handed_on)
        except BaseException:  # Python would go on to run the program, beside the live job
            os._exit(0)
    with contextlib.suppress(OSError):  # then the next standby loads less
        log.serve()


def _stand_by(site_folder: str, handed_on: str | None) -> None:
    from ddp_launch.standby import libraries
    from ddp_launch.standby.pacing import Pacer
    from ddp_watchdog.system.processes import Process, name_this_process

    attempt = int(os.environ[RESTARTS])
    name = Process.of(os.getpid()).name
    released = threading.Event()
    at_start = dict(os.environ)
    name_this_process(STANDBY_NAME)
    threading.Thread(target=_listen, args=[released], name="ddp-standby", daemon=True).start()
    gc.disable()  # the imports' objects last, and would be scanned again and again
    program = sys.orig_argv[-len(sys.argv)] if sys.argv[0] == "-m" else ""
    imports = _take_over(int(handed_on)) if handed_on else ask_the_live_rank()
    # The job has failed before, and may soon again. The first standby is ready at once instead,
    # since a job pays for that only one time.
    pacers = [Pacer(released, int(os.environ["LOCAL_WORLD_SIZE"]))] if attempt > 1 else []
    sys.meta_path[:0] = pacers
    wanted, users = libraries.divide(imports, program)
    try:
        libraries.load(wanted, users, released.is_set)
    except libraries.UnsafeImportError as error:
        left_out = {one.name for one in wanted if libraries.package_of(one.name) == error.package}
        python_path = os.pathsep.join(filter(None, [site_folder, at_start.get("PYTHONPATH")]))
        variables = at_start | {STANDBY_ROLE: "waiting", "PYTHONPATH": python_path}
        _start_over([each for each in imports if each.name not in left_out], variables)
    _load_ours({each.name for each in imports}, is_trainer=program == "ddp.train")
    sys.meta_path[:] = [finder for finder in sys.meta_path if finder not in pacers]
    gc.freeze()
    gc.enable()
    released.wait()
    name_this_process(name)


def _listen(released: threading.Event) -> None:
    with contextlib.suppress(OSError, ValueError):
        if call_helper("wait", os.environ[RESTARTS], deadline_s=None):
            return released.set()
    os._exit(0)


def _load_ours(loaded: set[str], is_trainer: bool) -> None:
    """Preload what is safe of our own modules.

    Most need MPI, and only for the trainer do we know how the program would load it.
    """
    if "ddp.session" in loaded:
        importlib.import_module("ddp.session")
    if is_trainer:
        importlib.import_module("ddp.mpi_library").load_mpi()  # which does not start it
        importlib.import_module("ddp.train.run.preparation")


def _start_over(imports: list[Import], variables: dict[str, str]) -> None:
    """Execute this process again with a shorter list, since an import cannot be undone."""
    descriptor = os.memfd_create("ddp-imports", flags=0)
    with open(descriptor, "w", closefd=False) as file:
        json.dump(imports, file)
    os.execve(sys.executable, sys.orig_argv, variables | {_LEFT_TO_LOAD: str(descriptor)})


def _take_over(descriptor: int) -> list[Import]:
    """Read the list that `_start_over` passed on."""
    with open(descriptor) as file:
        file.seek(0)
        return [Import(*each) for each in json.load(file)]
