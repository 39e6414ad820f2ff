"""Reports name Fortran's procedures as their source does."""

import pytest

from ddp_watchdog.model.evidence import Frame
from ddp_watchdog.report.symbols import _named


@pytest.mark.parametrize(
    ("file", "symbols", "shown"),
    [
        ("a.f90", "__my_grid_MOD_step step_ MAIN__ main", "my_grid::step,step,the main program"),
        ("a.F", "_gfortran_stop_numeric main", "the main program"),
        ("a.c", "step_ main", "step_,main"),
    ],
)
def test_names(file, symbols, shown):
    stack = tuple(Frame(file, 1, symbol) for symbol in symbols.split())
    assert ",".join(frame.function for frame in _named(stack)) == shown
