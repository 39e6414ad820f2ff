"""The chosen transport, on real ranks."""

import re

import pytest

CARRIERS = (
    "from ddp.session import start_session;"
    "from ddp_watchdog.launch.settings import resolve_settings;"
    "s = start_session(resolve_settings()); s.rank or print(s.route, s.carriers)"
)


@pytest.mark.core
def test_tcp_without_shared_memory_carries_everything_within_a_host(start):
    job = start(["-c", CARRIERS], ranks=2, env={"DDP_TRANSPORT": "tcp", "DDP_NO_SHM": "1"})
    # Another interface's counters may move too, with traffic that is not this job's.
    assert re.search(r"TCP on lo \[.*'lo'", job.succeed().output)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "env", "words"),
    [
        ("from mpi4py import MPI;", {"DDP_TRANSPORT": "tcp"}, "could not apply"),
        (
            "",
            {"DDP_TRANSPORT": "tcp", "OMPI_MCA_btl": "self,sm"},
            "own settings (OMPI_MCA_btl=self,sm)",
        ),
    ],
)
def test_a_choice_that_did_not_apply_is_said_once(start, before, env, words):
    assert start(["-c", before + CARRIERS], ranks=2, env=env).succeed().output.count(words) == 1


@pytest.mark.slow
@pytest.mark.parametrize("program", [["-m", "ddp.train"], ["-c", "import ddp; ddp.init()"]])
def test_a_refusal_is_printed_once(start, program):
    job = start(program, ranks=3, env={"DDP_IFACE": "nothing0"}).finish()
    assert job.returncode == 2
    assert job.output.count("lo (127.0.0.1/8)") == 1
