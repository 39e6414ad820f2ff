"""Asking what the main thread does must never hang the process, or keep its objects alive."""

import gc
import subprocess
import sys
import weakref

from ddp_watchdog.system.main_thread import main_frame

# A collection is made to fall on each allocation in turn. Freeing a `threading.local` takes the
# lock that Python holds while it lists the threads.
PROGRAM = """
import gc, threading
from ddp_watchdog.system.main_thread import handled_by_main, main_frame

for ask in (handled_by_main, main_frame):
    for allocations in range(1, 40):
        gc.collect()
        gc.set_threshold(10_000)
        garbage = [threading.local()]
        garbage.append(garbage)
        del garbage
        gc.set_threshold(allocations)
        assert (ask() is None) == (ask is handled_by_main) and gc.isenabled()
gc.disable()
assert main_frame() and not gc.isenabled()
"""


def test_a_garbage_collection_at_that_moment_does_no_harm():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=120)


def test_the_variables_of_a_function_end_with_it():
    def function():
        variable = {1}
        assert main_frame()
        return weakref.ref(variable)

    gc.disable()
    try:
        assert function()() is None
    finally:
        gc.enable()
