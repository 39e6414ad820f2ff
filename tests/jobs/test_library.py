"""The library on real ranks. The cases themselves are in programs/."""

import pytest

from cases import case_names
from launching import PROGRAMS

on_both_paths = pytest.mark.parametrize("path", ["window", "mpi"])


def at_one_to_three_ranks(marks_at_two=()):
    """The trainer's tests have four, and test_hosts.py has five."""
    rest = (pytest.param(n, marks=pytest.mark.heavy) for n in (1, 3))
    return pytest.mark.parametrize("ranks", [pytest.param(2, marks=marks_at_two), *rest])


@pytest.mark.parametrize("case", case_names("comm_cases"))
def test_collectives_and_loader(case_runs, case):
    case_runs.check("comm_cases", 4, case)


@on_both_paths
@pytest.mark.parametrize("case", case_names("gradient_cases"))
@at_one_to_three_ranks(pytest.mark.core)
def test_gradients_equal_one_process(case_runs, ranks, case, path):
    case_runs.check("gradient_cases", ranks, f"{case}-{path}")


@on_both_paths
@pytest.mark.parametrize("case", case_names("sharded_cases"))
@at_one_to_three_ranks()
def test_sharded_updates_equal_one_process(case_runs, ranks, case, path):
    case_runs.check("sharded_cases", ranks, f"{case}-{path}")


@pytest.mark.heavy
@pytest.mark.parametrize("no_shm", ["0", "1"])
def test_a_tensor_over_2_gib(start, no_shm):
    job = start([PROGRAMS / "huge_tensor.py"], ranks=2, env={"DDP_NO_SHM": no_shm})
    assert job.succeed(deadline_s=400).output.count("checked") == 2


@pytest.mark.heavy
def test_torch_compile_with_its_default_backend(start):
    job = start([PROGRAMS / "compiled.py"], ranks=2)
    assert job.succeed(deadline_s=400).output.count("checked") == 2


@pytest.mark.parametrize("case", case_names("uneven_cases"))
def test_unequal_data_equals_one_process(case_runs, case):
    case_runs.check("uneven_cases", 3, case)
