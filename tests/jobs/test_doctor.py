"""`ddp doctor` on one host, and its rules. Its tests on several are in test_hosts.py."""

import itertools
import json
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
# As a launcher sets them that the MPI library does not know.
FOREIGN = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}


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
    found = [f for f in assess(ranks, Route("ib"), "run", met=True) if f.level != "ok"]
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


@pytest.mark.core
@pytest.mark.parametrize("ranks", [0, 2])
def test_a_sound_host_passes(start, ranks):
    job = start(["doctor", "--json"], ranks=ranks, program="ddp").succeed()
    levels = {f["check"]: f["level"] for f in json.loads(job.output)["findings"]}
    assert (levels["launcher"], levels["py-spy"], levels["run folder"]) == ("ok",) * 3
    assert not job.run_dir.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "arguments"),
    [
        ("ddp", ["doctor"]),
        ("python", ["-m", "ddp.train"]),
        ("python", ["-c", "import ddp; ddp.init()"]),
    ],
)
def test_a_launcher_that_mpi_does_not_understand_is_refused(start, program, arguments):
    job = start(arguments, ranks=0, env=FOREIGN, program=program).finish()
    assert job.returncode != 0
    assert job.output.count("each rank believes that it is alone") == 1
    assert "--mpi=pmix" in job.output


def test_every_pair_of_hosts_meets_once(start):
    script = "from ddp.doctor.links import rounds; print([list(rounds(n)) for n in range(2, 9)])"
    listed = start(["-c", script], ranks=1).succeed().output
    for count, rounds in enumerate(json.loads(listed.replace("(", "[").replace(")", "]")), start=2):
        pairs = sorted(tuple(pair) for pairs in rounds for pair in pairs)
        assert pairs == list(itertools.combinations(range(count), 2))
