"""How the launching host reaches its helpers."""

import os
import select
import threading

import pytest

from ddp_watchdog.launch.commands import Launcher, on_one_host
from ddp_watchdog.launch.hosts import hosts_named_in
from ddp_watchdog.supervise.channel import Channel, answer_to


def pipe():
    incoming, outgoing = os.pipe()
    return os.fdopen(incoming, "rb"), os.fdopen(outgoing, "wb")


def test_a_channel_passes_over_a_launchers_own_output_and_never_hangs():
    (up_in, up_out), (down_in, down_out), never = pipe(), pipe(), threading.Event()
    up_out.write(b"Welcome to the cluster\n[1,0]<stdout>: ")
    launching = Channel(up_in, down_out, {})
    helper = Channel(down_in, up_out, {"twice": lambda n: 2 * n, "open": open, "wait": never.wait})
    unanswered = launching.ask("wait")
    assert answer_to(launching.ask("twice", "a\nb"), 30) == "a\nba\nb"
    with pytest.raises(OSError, match="Is a directory"):
        answer_to(launching.ask("open", "/"), 30)
    with pytest.raises(OSError, match="does not answer"):
        answer_to(unanswered, 0)
    helper.close()
    for asked in (unanswered, launching.ask("twice", 1)):
        with pytest.raises(OSError, match="has gone"):
            answer_to(asked, 30)
    launching.close()
    never.set()


def test_a_channel_that_was_abandoned_serves_nothing_more():
    (up_in, up_out), (down_in, down_out), served = pipe(), pipe(), []
    launching = Channel(up_in, down_out, {"report": served.append})
    unanswered = launching.ask("ping")
    launching.abandon()
    with pytest.raises(OSError, match="has gone"):
        answer_to(unanswered, 30)
    with up_out, down_in:
        up_out.write(b'mpi-ddp:{"number": 0, "request": ["report", "late"]}\n')
        up_out.flush()
        (closing := select.poll()).register(up_out, 0)
        assert closing.poll(30_000)  # the reader has seen the line, and has let go of the pipe
    assert served == []


def test_hosts_are_read_from_the_users_own_command(tmp_path):
    (tmp_path / "hosts").write_text("c slots=4\na\n")
    words = ["mpirun", "--host=a:2,b", "-hostfile", str(tmp_path / "hosts"), "-n", "4", "prog"]
    assert hosts_named_in(words) == ["a", "b", "c"]
    assert hosts_named_in(["mpirun", "-n", "2", "prog", "-f", str(tmp_path / "absent")]) == []


def test_a_helper_gets_only_the_options_that_reach_a_host(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    options = ["--tag-output", "--mca", "plm_rsh_agent", "rsh", "--map-by", "ppr:4:node"]
    words = on_one_host(Launcher("mpirun", "openmpi"), options, "b", ["helper"]).arguments
    assert words[:3] == ["mpirun", "-n", "1"]
    assert "b:1" in words
    assert words[-4:] == ["--mca", "plm_rsh_agent", "rsh", "helper"]
    assert not {"--tag-output", "ppr:4:node"} & set(words)
