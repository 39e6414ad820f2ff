"""The installed package works away from the checkout, beside PyPI's `watchdog`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from launching import QUICK, ddp_command

ROOT = Path(__file__).parents[2]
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


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.repeat)])
def test_the_main_job_runs_when_installed(start, tmp_path, bin_dir, origin):
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)
        (wheel,) = (tmp_path / "dist").glob("*.whl")
        url = wheel.as_uri()
    elif (ROOT / ".git").exists():
        url = f"git+{ROOT.as_uri()}".replace("://", "://localhost")  # older pips want a host
    else:
        pytest.skip("not a git checkout")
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
