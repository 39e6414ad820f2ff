"""The library on real ranks. The cases themselves are in programs/."""

import pytest

from cases import case_names
from launching import PROGRAMS, QUICK


def on_some_ranks_and_paths(marks_at_two=()):
    """The trainer's tests have four ranks, and test_hosts.py has the window on three and five."""
    two = (pytest.param(2, path, marks=marks_at_two) for path in ("window", "mpi"))
    marks = pytest.mark.heavy, pytest.mark.repeat
    rest = (pytest.param(*pair, marks=marks) for pair in [(1, "window"), (3, "mpi")])
    return pytest.mark.parametrize(("ranks", "path"), [*two, *rest])


@pytest.mark.parametrize("case", case_names("comm_cases"))
def test_collectives_and_loader(case_runs, case):
    case_runs.check("comm_cases", 4, case)


@pytest.mark.parametrize("case", case_names("gradient_cases"))
@on_some_ranks_and_paths([pytest.mark.core, pytest.mark.versions])
def test_gradients_equal_one_process(case_runs, ranks, case, path):
    case_runs.check("gradient_cases", ranks, f"{case}-{path}", None if ranks == 2 else f"-{path}")


@pytest.mark.parametrize("case", case_names("sharded_cases"))
@on_some_ranks_and_paths()
def test_sharded_updates_equal_one_process(case_runs, ranks, case, path):
    case_runs.check("sharded_cases", ranks, f"{case}-{path}", None if ranks == 2 else f"-{path}")


@pytest.mark.repeat("core")
@pytest.mark.core
@pytest.mark.versions
@pytest.mark.parametrize("case", case_names("shared_exchange_cases"))
def test_the_compiled_allreduce_equals_pythons(case_runs, case):
    case_runs.check("shared_exchange_cases", 3, case)


@pytest.mark.parametrize("case", case_names("drift_cases"))
def test_silent_mistakes_are_named_and_their_look_alikes_spared(case_runs, case):
    case_runs.check("drift_cases", 3, case)


@pytest.mark.heavy
@pytest.mark.parametrize("case", case_names("powersgd_cases"))
def test_low_rank_compression(case_runs, case):
    case_runs.check("powersgd_cases", 3, case)


@pytest.mark.repeat
@pytest.mark.heavy
def test_a_tensor_over_2_gib(start):
    job = start([PROGRAMS / "huge_tensor.py"], ranks=2, env=QUICK | {"DDP_NO_SHM": "1"})
    assert job.succeed(deadline_s=400).output.count("checked") == 2


@pytest.mark.repeat
@pytest.mark.heavy
def test_torch_compile_inside_and_outside_the_wrapper(start):
    job = start([PROGRAMS / "compiled.py"], ranks=2)
    assert job.succeed(deadline_s=400).output.count("checked") == 2


@pytest.mark.heavy
@pytest.mark.parametrize("case", case_names("uneven_cases"))
def test_unequal_data_equals_one_process(case_runs, case):
    case_runs.check("uneven_cases", 3, case)
