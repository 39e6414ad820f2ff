"""Jobs in which the recorder cannot see every call. They are told so once, and never ended."""

import sys
from pathlib import Path

import pytest

from compiling import build
from launching import BIN, PROGRAMS
from verdicts import SHORT

SOURCE = PROGRAMS / "unseen_calls.c"
OLDER_MPICC = Path("/usr/bin/mpicc.openmpi")
pytestmark = pytest.mark.slow


def assert_spared(start, words, *command, env=None):
    job = start(["watch", "--", "mpirun", *command], 0, env=SHORT | (env or {}), program="ddp")
    (said,) = [line for line in job.succeed().warnings if "gets only a warning" in line]
    assert words in said


def with_library(folder, name, *options):
    library = build(folder, "-shared", "-fPIC", "-DLIBRARY", *options, source=SOURCE)
    return build(
        folder, "-DFORTRAN", "-Wl,--no-as-needed", library.rename(folder / name), source=SOURCE
    )


def test_a_binding_that_passes_the_recorder_by(start, tmp_path):
    program = with_library(tmp_path, "libmpi_direct.so", "-DBINDING")
    assert_spared(start, "libmpi_direct.so hands Fortran's calls", "-n", 3, program)


@pytest.mark.repeat
def test_a_profiler_that_takes_fortrans_calls_first(start, tmp_path):
    assert_spared(start, "a profiler", "-n", 3, with_library(tmp_path, "libprofiler.so"))


@pytest.mark.repeat
def test_sessions(start, tmp_path):
    assert_spared(start, "uses MPI sessions", "-n", 3, build(tmp_path, "-DSESSION", source=SOURCE))


@pytest.mark.repeat
def test_a_function_that_the_recorders_mpi_lacks(start, tmp_path):
    if not OLDER_MPICC.exists() or (BIN / "hydra_pmi_proxy").exists():
        pytest.skip("needs Open MPI 5, and the system's Open MPI 4")
    program = build(tmp_path, "-DLATER_FUNCTION", source=SOURCE)
    assert_spared(start, "uses MPI_Barrier_init", "-n", 3, program, env={"MPICC": str(OLDER_MPICC)})


@pytest.mark.repeat
def test_a_function_that_python_takes_by_ctypes(start):
    program = (
        "import ctypes; from mpi4py import MPI; world = MPI.COMM_WORLD\n"
        "barrier = ctypes.CDLL(MPI.__file__).MPI_Barrier\n"
        "barrier(ctypes.c_void_p(world.handle)) if world.rank else world.Barrier()\n"
        "world.bcast(0)"
    )
    assert_spared(start, "takes MPI_Barrier by ctypes", "-n", 3, sys.executable, "-c", program)


@pytest.mark.repeat
def test_a_program_with_one_rank_that_is_not_watched(start, tmp_path):
    (tmp_path / "plain.py").write_text("from mpi4py import MPI; MPI.COMM_WORLD.Barrier()")
    job = start(["-m", "ddp.watch", "plain.py", ":", "-n", 1, sys.executable, "plain.py"], 2)
    assert ["only 2 of the 3 ranks" in line for line in job.succeed().warnings] == [True]
