"""What `ddp sbatch` writes, and the scripts in slurm/. They run under SLURM in test_slurm.py."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from ddp_launch.run.batch_script import batch_script, warning_seconds

SCRIPTS = sorted((Path(__file__).parents[3] / "slurm").glob("*.sh"))
AWKWARD = [
    "a b",
    "it's",
    '"$HOME" `id` \\n',
    "x\n#SBATCH --nodes=9\n#PBS -q y",
    "\r",
    "",
    "é\udcff",
]


def test_arguments_reach_the_program_unchanged_and_cannot_become_directives():
    script = batch_script([("--nodes", "1")], ["true\n#PBS -q z"], ["printf", "%s\\0", *AWKWARD])
    assert [line for line in script.split("\n") if line[:1] == "#"][1:] == ["#SBATCH --nodes=1"]
    printed = subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout
    assert printed.split(b"\0")[:-1] == list(map(os.fsencode, AWKWARD))


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="apt-get install shellcheck")
def test_every_script_passes_shellcheck(ddp_main, tmp_path):
    options = ["-N", "2", "-t", "1:00:00", "--setup", "module load mpi", "--directive", "mem=8G"]
    script = ddp_main("sbatch", *options, "--", "python", "-m", "ddp.train", "a b").stdout
    assert {"#SBATCH --mem=8G", "#SBATCH --time=1:00:00", "module load mpi"} <= set(
        script.split("\n")
    )
    (tmp_path / "made.sh").write_text(script)
    assert len(SCRIPTS) == 6
    subprocess.run(["shellcheck", tmp_path / "made.sh", *SCRIPTS], check=True)


@pytest.mark.parametrize(
    "options",
    [
        ["-p", "a\n#SBATCH -N9"],
        ["--directive", "x=1\nrm y"],
        ["--directive", "; id"],
        ["-t", "soon"],
    ],
)
def test_a_bad_directive_is_refused(ddp_main, options):
    result = ddp_main("sbatch", *options, "--", "true")
    assert (result.returncode, result.stdout) == (2, "")


@pytest.mark.parametrize(
    ("limit", "seconds"), [("2", 40), ("4:30", 90), ("0:03:00", 60), ("1-0", 120)]
)
def test_a_short_job_is_warned_later(limit, seconds):
    assert warning_seconds(limit) == seconds
