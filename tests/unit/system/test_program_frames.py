"""Which compiled frames are the program's, and which the runtime's."""

import os

import pytest

from ddp_watchdog.model.frames import place_text, telling_frame
from ddp_watchdog.system.processes import Process
from ddp_watchdog.system.unwinder import NativeFrame, program_stack

SYSTEM = "/usr/lib/x86_64-linux-gnu"
SOLVE = NativeFrame("Solver::step", f"{SYSTEM}/libsolver.so.0")
START = [
    NativeFrame("__libc_start_call_main", f"{SYSTEM}/libc.so.6"),
    NativeFrame("??", "/usr/bin/solve"),
]


def places(*frames):
    """The telling frame's, and then each frame's."""
    stack = program_stack([*frames, *START], Process.of(os.getpid()))
    return list(map(place_text, (telling_frame(stack), *stack)))


@pytest.mark.parametrize("main", ["??", "main", "0x11c0"])
@pytest.mark.parametrize(
    "runtime",
    [
        f"{SYSTEM}/libm.so.6",
        f"{SYSTEM}/libgfortran.so.5",
        f"{SYSTEM}/openmpi/lib/openmpi3/mca_pml_ob1.so",
        f"{SYSTEM}/libmca_common_sm.so.40",
        "/opt/ucx/lib/ucx/libuct_ib.so.0",
        "/opt/conda/lib/libpython3.12.so.1.0",
        "/usr/bin/python3.11",
        "[vdso]",
    ],
)
def test_a_program_whose_code_is_in_a_system_library_is_named_by_that(runtime, main):
    frames = NativeFrame("inner", runtime), SOLVE, NativeFrame(main, "/usr/bin/solve")
    assert places(*frames) == [*["libsolver.so.0 in Solver::step"] * 2, f"solve in {main}"]


def test_what_mpi_calls_is_not_the_programs_even_if_the_entry_left_no_frame():
    inside = NativeFrame("deflate", f"{SYSTEM}/libz.so.1"), NativeFrame("??", "/mpi/libmpi.so.40")
    assert places(*inside, SOLVE) == ["libsolver.so.0 in Solver::step"] * 2


def test_the_users_line_comes_before_a_system_library_that_has_lines_too():
    main = NativeFrame("main", "/home/a/solve", "/home/a/solve.c", 12)
    assert places(SOLVE._replace(file="src/step.cc", line=7), main)[0] == "solve.c:12 in main"


def test_the_programs_own_function_comes_before_a_librarys():
    assert places(SOLVE, NativeFrame("load", "/home/a/solve"))[0] == "solve in load"
