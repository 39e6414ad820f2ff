"""mpi4py programs that end, or fail to end, in unusual ways: `exits.py NAME [HOW]`."""

import ctypes
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

if sys.argv[1] == "blocked_before_mpi":
    time.sleep(600)  # blocked_before_mpi

from mpi4py import MPI

from pauses import begin_pause, busy_pause

WORLD = MPI.COMM_WORLD
WAYS_OUT = {
    "_exit": lambda: os._exit(1),
    "abort": lambda: os.abort(),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "Abort": lambda: WORLD.Abort(1),
}


def fail_on_rank_one():
    if WORLD.rank == 1:
        raise KeyError("mask")  # fail_on_rank_one
    WORLD.Barrier()


def own_hook(how):
    def leave(*error):
        traceback.print_exception(*error)
        WAYS_OUT[how]()

    sys.excepthook = leave
    fail_on_rank_one()


def except_block(how):
    try:
        fail_on_rank_one()
    except KeyError:
        WAYS_OUT[how]()


def interrupted_record():
    """As when torch's handler of SIGCHLD raises while the first error is being written down."""
    opened = itertools.count()

    def interrupt(event, _):
        if event == "open" and hasattr(sys, "last_value") and next(opened) == 0:
            raise RuntimeError("DataLoader worker (pid 1) is killed by signal: Killed.")

    sys.addaudithook(interrupt)
    fail_on_rank_one()


def stalls():
    if WORLD.rank == 1:
        Path("stalled").write_text(str(os.getpid()))
        time.sleep(600)
    WORLD.Barrier()


def upload():
    threading.Event().wait()  # upload


def thread_outlives():
    if WORLD.rank == 1:
        threading.Thread(target=upload, name="uploader").start()


def destructor_blocks():
    """It runs when Python has gone, as those of a library in C++ do."""
    if WORLD.rank == 1:
        libc = ctypes.CDLL(None)
        libc.__cxa_atexit(libc.sleep, ctypes.c_void_p(600), None)


def stale_lock():
    """The errors that it catches are noted in a file, which is no output of the program's."""
    for name in itertools.cycle(["/", "/proc/none"]):
        try:
            os.mkdir(name)
        except OSError:
            time.sleep(0.3)


def healthy():
    """Each part looks like a fault for longer than the timeout."""
    lasts = begin_pause()
    while lasts():
        print("no new shard yet", flush=True)
        time.sleep(0.3)
    WORLD.Barrier()
    try:
        raise KeyError("mask")
    except KeyError:  # this ends a child, and not the rank
        with subprocess.Popen(["sleep", "600"]) as child:
            os.kill(child.pid, signal.SIGKILL)
    if WORLD.rank == 1:
        threading.Thread(target=busy_pause).start()


if __name__ == "__main__":
    WORLD.Barrier()
    globals()[sys.argv[1]](*sys.argv[2:])
