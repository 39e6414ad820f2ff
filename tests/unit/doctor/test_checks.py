"""The doctor's rules."""

from dataclasses import replace

import pytest

from ddp.doctor.checks import assess
from ddp.doctor.facts import HostFacts, RankFacts
from ddp_launch.transport.selection import Host
from ddp_watchdog.model.network import Port
from ddp_watchdog.model.route import Route

VERSIONS = dict.fromkeys(
    ["python", "mpi-ddp", "torch", "mpi4py", "MPI", "firmware of mlx5_0"], "1.2"
)


def problems(cores=("ab", "cd"), **changes):
    ranks = []
    for number in range(3):
        host = Host(f"n{number}", ports=(Port("mlx5_0:1", "ACTIVE", "InfiniBand"),))
        facts = HostFacts(host, VERSIONS, None, 8 << 30, "", "", 4)
        facts = replace(facts, **changes) if number == 1 else facts
        for place, mine in enumerate(cores if number == 1 else ("ab", "cd")):
            ranks.append(
                RankFacts(len(ranks), host.name, list(mine), None, None if place else facts)
            )
    found = [
        f for f in assess(ranks, Route("ib"), "run", hosts_share_folder=True) if f.level != "ok"
    ]
    assert all(finding.fix and "host n1" in finding.message for finding in found)
    return [(finding.check, finding.level) for finding in found]


@pytest.mark.parametrize(
    ("changes", "check", "level"),
    [
        ({"versions": VERSIONS | {"MPI": "1.3"}}, "versions", "error"),
        ({"versions": VERSIONS | {"firmware of mlx5_0": "9"}}, "versions", "warning"),
        ({"locked_bytes": 64 << 10}, "locked memory", "error"),
        ({"shm_free_bytes": 64 << 20}, "shared memory", "warning"),
        ({"py_spy_problem": "py-spy failed"}, "py-spy", "warning"),
        ({"run_dir_problem": "/: read-only"}, "run folder", "error"),
        ({"cores": ("a", "a")}, "cores", "warning"),
        ({"cores": ("a", "b")}, "cores", "warning"),
    ],
)
def test_the_odd_host_is_named_with_a_fix(changes, check, level):
    assert problems() == []
    assert problems(**changes) == [(check, level)]
