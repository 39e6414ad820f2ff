"""`ddp watch` on Fortran. Rank 0 includes mpif.h, rank 1 uses `mpi`, and rank 2 uses `mpi_f08`.

The MPI is the system's, since PyPI's have no bindings for Fortran.
"""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from compiling import FORTRAN_CASES, FORTRAN_SOURCE, assert_case, build
from launching import BIN, PROGRAMS
from tiers import marks_for
from verdicts import assert_verdict

MPICC, MPIF90, MPIRUN = (f"/usr/bin/{name}.openmpi" for name in ("mpicc", "mpif90", "mpirun"))
BINDINGS = ("MPIF_H", "USE_MPI", "USE_MPI_F08")
IN_CI = {"each_rank_takes_a_turn_in_c", "all_differ_in_type", "segfault"}
# The recorder of the tests' own Open MPI fits the system's, which saves building another.
RECORDER = {"MPICC": MPICC} if (BIN / "hydra_pmi_proxy").exists() else {}

pytestmark = pytest.mark.skipif(
    not (Path(MPIF90).exists() and shutil.which("gfortran")), reason="needs gfortran and Open MPI"
)


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fortran")
    in_c = build(folder, "-c", source=PROGRAMS / "extension.c", compiler=MPICC)
    options = "-g", "-w", "-fallow-argument-mismatch"  # mpif.h declares no interfaces
    for binding in BINDINGS:
        command = [MPIF90, *options, f"-D{binding}", FORTRAN_SOURCE, in_c, "-o", binding]
        subprocess.run(command, cwd=folder, check=True, timeout=120)
    return [folder / binding for binding in BINDINGS]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=marks_for(name, (), IN_CI)) for name in FORTRAN_CASES]
)
def test_the_verdict_is_right(start, programs, name):
    each = [word for program in programs for word in (":", "-n", 1, program, name)]
    env = FORTRAN_CASES[name].variables(1.5) | RECORDER
    job = start(["watch", "--", MPIRUN, *each[1:]], 0, env=env, program="ddp")
    assert_case(job, name, FORTRAN_SOURCE)


@pytest.mark.repeat
@pytest.mark.slow
def test_calls_from_a_fortran_library_are_matched_with_pythons(start, tmp_path):
    (source := tmp_path / "library.f90").write_text(
        "subroutine total() bind(c)\n"
        "  use mpi_f08\n"
        "  double precision :: x = 1\n"
        "  call MPI_Allreduce(MPI_IN_PLACE, x, 1, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD)\n"
        "end subroutine\n"
    )
    library = build(tmp_path, "-g", "-shared", "-fPIC", source=source, compiler=MPIF90)
    program = (
        "import array, ctypes, sys; from mpi4py import MPI; world = MPI.COMM_WORLD\n"
        "total, x = ctypes.CDLL(sys.argv[1]).total, array.array('d', [1])\n"
        "total() if world.rank == 1 else world.Allreduce(MPI.IN_PLACE, x)\n"
        "total() if world.rank == 2 else world.Barrier()"
    )
    env = {"MPI4PY_LIBMPI": f"/usr/lib/{platform.machine()}-linux-gnu/libmpi.so.40"} | RECORDER
    command = ["watch", "--", MPIRUN, "-n", 3, sys.executable, "-c", program, library]
    report = assert_verdict(start(command, 0, env=env, program="ddp"), "mismatch", [2])
    assert report["collective"]["seq"] == 2
    assert {"file": str(source), "line": 4}.items() <= report["ranks"][2]["stack"][0].items()
