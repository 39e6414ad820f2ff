"""What a rank works out about its host, and what importing the packages costs."""

import math
import os
import subprocess
import sys
from importlib import metadata

import pytest

import ddp
from ddp_launch.cores import thread_share
from ddp_watchdog.journal.folder import Identity
from ddp_watchdog.launch.settings import resolve_settings


@pytest.mark.parametrize(
    ("on_host", "quota", "threads"),
    [
        (["abcdefgh"] * 2, math.inf, 4),
        (["abcdef"] * 3, math.inf, 2),
        (["abcd", "efgh"], math.inf, 4),
        (["a", "b"], math.inf, 1),
        (["ab"] * 4, math.inf, 1),
        (["abcdefgh"] * 2, 4.0, 2),
    ],
)
def test_threads_are_the_ranks_share_of_its_cores(on_host, quota, threads):
    assert thread_share(on_host[0], on_host, quota) == threads


def test_a_flag_beats_its_variable(monkeypatch):
    monkeypatch.setenv("DDP_RUN_DIR", "variable")
    monkeypatch.setenv("DDP_HANG_TIMEOUT", "7")
    monkeypatch.setenv("DDP_NO_SHM", "1")
    plain, flagged = resolve_settings(), resolve_settings("flag", 0)
    assert (plain.run_dir.name, plain.hang_timeout_s, plain.no_shm) == ("variable", 7, True)
    assert (flagged.run_dir.name, flagged.hang_timeout_s) == ("flag", 0)


@pytest.mark.parametrize("name", ["DDP_HANG_TIMEOUT", "DDP_START_TIMEOUT"])
@pytest.mark.parametrize("text", ["soon", "-1", "inf", "nan"])
def test_a_timeout_must_be_a_number_of_seconds(monkeypatch, name, text):
    monkeypatch.setenv(name, text)
    with pytest.raises(ddp.UsageError, match=f"{name} is '{text}', which is not a number"):
        resolve_settings()


@pytest.mark.parametrize(("hang", "start", "timeout"), [(5, 60, 60), (5, 1, 5), (0, 60, 0)])
def test_the_start_timeout_never_ends_a_job_sooner(hang, start, timeout):
    identity = Identity(0, 2, "n1", 0, 0, "run", hang_timeout_s=hang, start_timeout_s=start)
    assert identity.timeout_now_s == timeout


def test_importing_loads_neither_torch_nor_mpi():
    program = (
        "import sys, ddp, ddp.cli, ddp.train, ddp_watchdog.monitor.sentinel;"
        "ddp.init, ddp.UsageError;"
        "print(sorted({'torch', 'mpi4py', 'numpy'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_the_version_is_the_packages(ddp_main):
    assert ddp.__version__ == metadata.version("mpi-ddp")
    assert ddp_main("--version").stdout == f"mpi-ddp {ddp.__version__}\n"


@pytest.mark.parametrize(("level", "shown"), [("debug", 1), ("", 0)])
def test_the_debug_log_says_once_why_evidence_is_missing(level, shown):
    program = "from ddp_watchdog.peers.job_folder import *\n"
    program += "for _ in 'ab': JobFolder(Path('/absent')).names('hosts')"
    env = os.environ | {"DDP_LOG": level}
    log = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert (log.returncode, log.stderr.count("ignored FileNotFoundError")) == (0, shown)
