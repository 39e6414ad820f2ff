import sys
import time

import pytest


@pytest.fixture(autouse=True)
def no_mpi_and_no_sleep(monkeypatch):
    def refuse(seconds):
        # The standard library naps for a moment while it waits for a child to exit.
        if sys._getframe(1).f_globals["__name__"] != "subprocess":
            pytest.fail("a unit test must not sleep: supply a clock")

    monkeypatch.setattr(time, "sleep", refuse)
    yield
    assert "mpi4py.MPI" not in sys.modules, "a unit test must not load MPI"
