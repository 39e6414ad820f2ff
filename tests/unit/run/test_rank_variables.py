"""torchrun's variables, as a real shell works them out from each launcher's."""

import subprocess

import pytest

from ddp_launch.run.rank_variables import with_rank_variables
from ddp_watchdog.launch.launcher import MPI_LAUNCHERS


def output_of(command, variables):
    return subprocess.run(command, env=variables, capture_output=True, check=True, text=True).stdout


def variables_of(family, hosts, node, local_rank, given=None):
    counts = list(hosts.values()) or [2]
    place = sum(counts[:node]) + local_rank, sum(counts), local_rank, counts[node]
    names = MPI_LAUNCHERS[family]
    in_order = names.rank, names.size, names.local_rank, names.local_size
    launchers = dict(zip(in_order, map(str, place), strict=True))
    launchers = {name: value for name, value in launchers.items() if name}
    command = with_rank_variables(["/usr/bin/env"], family, hosts, 20001, given or {})
    stale = {"RANK": "9", "WORLD_SIZE": "9", "ODD.NAME": "kept"}
    lines = output_of(command, launchers | stale | {"SLURM_NODEID": str(node)}).splitlines()
    return dict(line.split("=", 1) for line in lines)


@pytest.mark.parametrize("family", MPI_LAUNCHERS)
@pytest.mark.parametrize(
    ("hosts", "node", "expected"),
    [
        ({}, 0, "1 2 1 2 0 127.0.0.1"),
        ({"me@a": 2, "b": 2, "c": 2}, 2, "5 6 1 2 2 a"),
        ({"a": 3, "b": 1, "c": 2}, 0, "1 6 1 3 0 a"),
        ({"a": 3, "b": 1, "c": 2}, 2, "5 6 1 2 2 a"),
    ],
)
def test_a_rank_gets_its_place(family, hosts, node, expected):
    variables = variables_of(family, hosts, node, local_rank=1)
    names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK MASTER_ADDR".split()  # noqa: SIM905
    assert [variables[name] for name in names] == expected.split()
    assert (variables["MASTER_PORT"], variables["ODD.NAME"]) == ("20001", "kept")


def test_the_users_address_and_port_stay():
    given = {"MASTER_ADDR": "a $b", "MASTER_PORT": "7"}
    assert given.items() <= variables_of("openmpi", {"a": 1, "b": 1}, 1, 0, given).items()


def test_arguments_reach_the_program_unchanged():
    words = ["", "a b", "$RANK", "'\"\\", "*", "-c", "two\nlines"]
    command = with_rank_variables(["/usr/bin/printf", "%s|", *words], "srun", {}, 1, {})
    assert output_of(command, {}) == "".join(f"{word}|" for word in words)
