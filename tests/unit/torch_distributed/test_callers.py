"""The line that a call is journalled under."""

import contextlib
import sys

from ddp_watchdog.recorders.callers import users_frame


def function_named_for(op):
    @contextlib.contextmanager
    def library():  # its caller is a frame of contextlib
        yield users_frame(sys._getframe(1), op).f_code.co_name

    def synchronize():
        with library() as name:
            return name

    return synchronize()


def test_libraries_are_passed_over_and_so_is_the_users_wrapper_of_a_barrier():
    assert function_named_for("allreduce") == "synchronize"
    assert function_named_for("barrier") == "function_named_for"
