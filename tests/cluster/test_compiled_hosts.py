"""A C program under `ddp watch` on two hosts: ranks 0 and 1 on h1, and rank 2 on h2."""

import pytest

from compiling import CASES, assert_case, build
from tiers import repeats_but

pytestmark = pytest.mark.hosts


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    return build(tmp_path_factory.mktemp("compiled"), "-g")


@pytest.mark.parametrize(
    "name",
    repeats_but(
        [
            "blocked",
            "segfault",
            "mpi_gives_up_on_an_argument",
            "exits_without_finalize",
            "bcast_of_another_type",
            "rank_zero_evaluates_for_long",
        ],
        "blocked",
    ),
)
def test_the_verdict_is_right(lab, tmp_path, program, name):
    mpirun = ["mpirun", "-n", 3, "-host", "h1:2,h2:1", "--bind-to", "none"]
    mpirun += ["--mca", "btl_tcp_if_include", "eth1"]  # or MPI tries the hosts' docker0
    mpirun += ["--mca", "opal_abort_delay", 0]
    job = lab.ddp(tmp_path, ["watch", "--", *mpirun, program, name], CASES[name].variables(2))
    report = assert_case(job, name)
    assert not report or [rank["host"] for rank in report["ranks"]] == ["h1", "h1", "h2"]
    assert lab.journal_folders() == []
