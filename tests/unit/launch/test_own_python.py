"""The watchdog runs on its own Python, and a rank needs nothing but the standard library."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

import ddp_watchdog
from ddp_watchdog.launch.own_python import own_python_command, own_python_variables
from ddp_watchdog.supervise.fallback.reasons import SITE_FOLDER

OUR_FOLDER = str(Path(ddp_watchdog.__file__).parents[1])
A_RANK = """
import importlib.util, site, sys
site.execsitecustomize()
from ddp_watchdog.recorders.mpi import loading
watchdog = sys.modules["ddp_watchdog.rank.watchdog"].Watchdog.running
watchdog.close()
print(watchdog.identity.rank, watchdog.scratch.exists(), *sys.modules)
"""


def test_a_rank_with_no_packages_registers_and_closes_with_few_modules(tmp_path):
    place = {
        "TORCHELASTIC_RUN_ID": "a",
        "RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_PORT": tmp_path.name,
    }
    watch = {"PYTHONPATH": SITE_FOLDER, "DDP_WATCH": str(tmp_path / "run")}
    env = os.environ | place | watch | own_python_variables()
    output = subprocess.check_output(
        [sys.executable, "-S", "-c", A_RANK], env=env, cwd=tmp_path, text=True, timeout=60
    )
    rank, has_left_its_folder, *modules = output.split()
    assert (rank, has_left_its_folder) == ("0", "False")
    packages = {name.partition(".")[0] for name in modules if not name.startswith("_")}
    assert packages - sys.stdlib_module_names == {"ddp_watchdog", "sitecustomize"}
    ours = {name.split(".")[1] for name in modules if name.startswith("ddp_watchdog.")}
    assert ours == {"journal", "launch", "model", "rank", "recorders", "system"}


@pytest.mark.parametrize(
    ("folder", "python"), [(OUR_FOLDER, "/given"), ("/another", sys.executable)]
)
def test_a_job_with_its_own_copy_keeps_to_its_own_python(monkeypatch, folder, python):
    monkeypatch.setenv("DDP_PYTHON", "/given")
    monkeypatch.setenv("DDP_PYTHON_PATH", f"{folder}:/more")
    assert own_python_command("module")[0] == python


def test_the_jobs_modules_do_not_replace_ours(tmp_path):
    for name in ("msgspec", "json", "ddp_watchdog"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the module of the job ran')")
    command = own_python_command("ddp_watchdog.monitor.rank_tasks", "close", tmp_path, "")
    env = os.environ | {"PYTHONPATH": str(tmp_path), "PYTHONHOME": "/of/the/job"}
    subprocess.run(command, env=env, cwd=tmp_path, check=True, timeout=60)


def test_the_command_prefers_its_own_packages_to_those_on_pythonpath(tmp_path):
    (tmp_path / "msgspec.py").write_text("raise SystemExit('it is for another Python')")
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    (run_dir := tmp_path / "run").mkdir()
    subprocess.run(
        [Path(sys.executable).with_name("ddp"), "report", run_dir], env=env, check=True, timeout=60
    )


@pytest.mark.parametrize("command", ["run", "sbatch", "doctor", "bench", "predict"])
def test_without_the_full_package_a_command_says_what_to_install(ddp_main, monkeypatch, command):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    result = ddp_main(command, "-n", "2")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "pip install ." in result.stderr
