"""`ddp doctor` on one host. Its tests on several are in test_hosts.py."""

import itertools
import json

import pytest

# As a launcher sets them that the MPI library does not know.
FOREIGN = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}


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
