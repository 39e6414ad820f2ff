"""What a rank works out about its host, and what importing the packages costs."""

import math
import subprocess
import sys

import pytest

from ddp_launch.cores import thread_share
from ddp_launch.settings import resolve_settings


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


def test_importing_loads_neither_torch_nor_mpi():
    program = (
        "import sys, ddp, ddp.cli, ddp.train, ddp_watchdog.monitor.sentinel;"
        "ddp.init, ddp.UsageError;"
        "print(sorted({'torch', 'mpi4py', 'numpy'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
