"""Which processes are refused for having come from torchrun, in made-up lines of ancestors."""

from dataclasses import dataclass

import pytest

from ddp_launch import torchrun
from ddp_watchdog.launch.launcher import Launch

PLACE = {"TORCHELASTIC_RUN_ID": "none", "RANK": "1", "WORLD_SIZE": "2"}


@dataclass
class Ancestor:
    program: str
    variables: dict
    above: "Ancestor | None" = None

    def parent(self):
        return self.above

    def environment(self):
        return self.variables


SLURM = Ancestor("/sbin/slurmstepd", {})
AGENT = Ancestor("/bin/python3.11", {}, SLURM)
RANK = Ancestor("/bin/python3.11", PLACE, AGENT)
MPIRUN = Ancestor("/bin/prterun", PLACE, AGENT)
ALONE = Launch(rank=0, size=1, job="", parent=None)


@pytest.mark.parametrize(
    ("parent", "launch", "variables", "refused"),
    [
        pytest.param(AGENT, ALONE, PLACE, True, id="torchrun"),
        pytest.param(Ancestor("/bin/bash", PLACE, AGENT), ALONE, PLACE, True, id="wrapper"),
        pytest.param(
            AGENT,
            Launch(rank=0, size=1, job="", parent=SLURM, launcher="srun"),
            PLACE,
            True,
            id="srun torchrun",
        ),
        pytest.param(
            AGENT,
            Launch(rank=1, size=2, job="", parent=SLURM, launcher="srun"),
            PLACE,
            False,
            id="one for each task",
        ),
        pytest.param(AGENT, ALONE, PLACE | {"WORLD_SIZE": "1"}, False, id="single process"),
        pytest.param(RANK, ALONE, PLACE, False, id="child"),
        pytest.param(Ancestor("/bin/dash", PLACE, RANK), ALONE, PLACE, False, id="os.system"),
        pytest.param(
            MPIRUN,
            Launch(rank=0, size=4, job="", parent=MPIRUN, launcher="openmpi"),
            PLACE,
            False,
            id="inner mpirun",
        ),
        pytest.param(AGENT, ALONE, {"RANK": "1", "WORLD_SIZE": "2"}, False, id="no torchrun"),
    ],
)
def test_only_torchruns_own_processes_are_refused(monkeypatch, parent, launch, variables, refused):
    monkeypatch.setattr(torchrun.os, "environ", variables)
    monkeypatch.setattr(torchrun, "detect_launch", lambda: launch)
    monkeypatch.setattr(torchrun.Process, "of", lambda _: Ancestor("", variables, parent))
    assert torchrun.is_one_of_several_from_torchrun() == refused
