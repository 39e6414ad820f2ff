"""The table of intercepted functions, and what the user hears when nothing can be built."""

import pytest

from ddp_watchdog.recorders.native.building import preload_variables
from ddp_watchdog.recorders.native.functions import declared_in


def test_only_functions_of_this_mpi_are_intercepted():
    header = "int PMPI_Bcast(void *); int PMPI_Bcast_c (void *); int MPI_Bcast_init(void *);"
    names = [function.name for function in declared_in(header)]
    assert names == ["Init", "Init_thread", "Bcast", "Bcast_c"]


@pytest.mark.parametrize(
    ("script", "cache", "words"),
    [
        ("echo 'x.c:1: fatal error: mpi.h: No such file' >&2; exit 1", "cache", "mpi.h: No such"),
        ("true", "a cache", "no space or colon"),
        ("true", "mpicc/cache", "cannot write to"),
    ],
)
def test_a_failure_is_told_once_and_adds_no_variable(monkeypatch, tmp_path, script, cache, words):
    (compiler := tmp_path / "mpicc").write_text(f"#!/bin/sh\n{script}\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("MPICC", str(compiler))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / cache))
    said = []
    assert preload_variables("mpirun", said.append) == {}
    assert [words in message for message in said] == [True]
