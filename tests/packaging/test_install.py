"""Both packages work when installed away from the checkout, also beside PyPI's `watchdog`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from environments import environment_without_us
from launching import BIN, QUICK, ddp_command
from verdicts import SHORT, assert_verdict

ROOT = Path(__file__).parents[2]
ORIGINS = ["wheel", pytest.param("git", marks=pytest.mark.repeat)]
pytestmark = pytest.mark.heavy


def run(*command):
    subprocess.run(list(map(str, command)), check=True, timeout=900)


@pytest.fixture(scope="module")
def bin_dir(tmp_path_factory):
    environment = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", environment)
    # Copying torch in would take a minute. pip still installs everything that it depends on.
    (packages,) = environment.glob("lib/*/site-packages")
    for path in Path(torch.__file__).parents[1].glob("*torch*"):
        if re.fullmatch(r"(func)?torch(gen|-.*)?", path.name):
            (packages / path.name).symlink_to(path)
    return environment / "bin"


def url_of(origin, project, folder):
    """Where pip can install a project from: a wheel that is built now, or the checkout's git."""
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--outdir", folder / "dist", project)
        (wheel,) = (folder / "dist").glob("*.whl")
        return wheel.as_uri()
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    url = f"git+{ROOT.as_uri()}".replace("://", "://localhost")  # older pips want a host
    return url if project == ROOT else f"{url}#subdirectory={project.name}"


@pytest.mark.parametrize("origin", ORIGINS)
def test_the_watchdog_alone_is_small_and_ends_a_hung_job(start, tmp_path, origin):
    own = tmp_path / "watchdog"
    run(sys.executable, "-m", "venv", "--without-pip", own)
    url = url_of(origin, ROOT / "watchdog", tmp_path)
    run(sys.executable, "-m", "pip", "--quiet", "--python", own / "bin" / "python", "install", url)
    (packages,) = own.glob("lib/*/site-packages")
    assert sum(path.lstat().st_size for path in own.rglob("*")) < 50e6
    assert not {"ddp", "ddp_launch", "torch", "mpi4py", "numpy"} & set(os.listdir(packages))

    python = environment_without_us(tmp_path / "theirs")
    program = "from mpi4py import MPI; import time; time.sleep(600 * MPI.COMM_WORLD.rank)"
    command = [
        "watch",
        "--",
        "mpirun",
        "-n",
        2,
        python,
        "-c",
        f"{program}; MPI.COMM_WORLD.Barrier()",
    ]
    env = SHORT | {"MPICC": "absent", "MPI4PY_LIBMPI": str(BIN.parent / "lib")}
    job = start(command, ranks=0, env=env, program=own / "bin" / "ddp")
    assert assert_verdict(job, "stalled", [1])["collective"]["seq"] == 1
    page = ddp_command("report", job.run_dir, "--html", tmp_path / "page.html", bin_dir=own / "bin")
    assert page.stdout.startswith("ddp: rank 1 stalled"), page.stderr
    assert "pip install ." in ddp_command("doctor", bin_dir=own / "bin").stderr


@pytest.mark.parametrize("origin", ORIGINS)
def test_the_main_job_runs_when_installed(start, tmp_path, bin_dir, origin):
    url = url_of(origin, ROOT, tmp_path)
    pip = [bin_dir / "python", "-m", "pip", "--quiet"]
    run(*pip, "uninstall", "--yes", "mpi-ddp")
    run(*pip, "install", "-c", ROOT / "constraints.txt", f"mpi-ddp[openmpi] @ {url}", "watchdog")
    run(bin_dir / "python", "-c", "import ddp, watchdog.observers")

    drill = ["--inject", "stall:rank=1,step=30", "--hang-timeout", 3]
    job = start(["-m", "ddp.train", *drill], ranks=2, env=QUICK, bin_dir=bin_dir).finish()
    assert "accuracy" in job.output
    assert str(bin_dir.parent) in job.report["ranks"][1]["stack"][0]["file"]
    text = ddp_command("report", job.run_dir, bin_dir=bin_dir).stdout
    assert text.startswith("ddp: rank 1 stalled at step 30, at drill.py")
    page = ddp_command("report", job.run_dir, "--html", tmp_path / "page.html", bin_dir=bin_dir)
    assert page.returncode == 0, page.stderr
