"""What can be told from the ranks' own records, when no monitor saw them die."""

import os
import subprocess
import sys
import time

import pytest

from ddp_watchdog.diagnosis.causes import find_proved_fault
from ddp_watchdog.journal.folder import JournalFolder
from ddp_watchdog.journal.records import read_identities
from ddp_watchdog.sources import journal_source
from ddp_watchdog.sources.journal_source import JournalSource
from ddp_watchdog.system.exits import Exits, hold_exit_pipe
from ddp_watchdog.system.processes import Process

RANK_INSIDE_A_CALL = """
import os, pathlib, resource, sys, time
from ddp_watchdog.journal import exit_record, folder, writer
from ddp_watchdog.model import evidence, route
from ddp_watchdog.system import processes

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
rank, size = map(int, sys.argv[2:])
files, me = folder.JournalFolder(pathlib.Path(sys.argv[1])).files(os.getpid()), os.getpid()
record = writer.Journal(files, size)
exit_record.record_signals(files)
ticks, over_rdma = processes.Process.of(me).start_ticks, route.Route("ib")
files.save_identity(folder.Identity(rank, size, "h", me, ticks, "", 9, route=over_rdma))
call = writer.describe(evidence.Kind.CHECKED, "allreduce")
record.thread_log().begin(call, record.open_channel("world").index, 1)
print(flush=True)
time.sleep(60)
"""


def start_ranks(folder, size):
    command = [sys.executable, "-c", RANK_INSIDE_A_CALL, folder]
    ranks = [
        subprocess.Popen([*command, str(rank), str(size)], stdout=subprocess.PIPE)
        for rank in range(size)
    ]
    for rank in ranks:
        rank.stdout.readline()
    return ranks


@pytest.mark.parametrize(
    ("signals", "cause"), [((6, 15), "transport"), ((15, 6), "cancelled")], ids=["abort", "cancel"]
)
def test_an_abort_inside_mpi_counts_only_if_it_came_before_the_sigterm(tmp_path, signals, cause):
    for rank, signal in zip(reversed(start_ranks(tmp_path, 2)), signals, strict=True):
        rank.send_signal(signal)
        rank.wait(30)
        time.sleep(0.05)  # a file's time is as coarse as the kernel's tick
    assert find_proved_fault(JournalSource(JournalFolder(tmp_path)).look()).cause == cause


def test_a_rank_that_was_killed_before_the_first_look_was_not_cancelled(tmp_path, monkeypatch):
    survivor, killed = start_ranks(tmp_path, 2)
    killed.kill(), killed.wait(30)
    source = JournalSource(folder := JournalFolder(tmp_path))
    follow, in_order = source._exits.follow, read_identities(folder)

    def follow_and_lose(*process):
        follow(*process), survivor.terminate(), survivor.wait(30)

    monkeypatch.setattr(journal_source, "read_identities", lambda _: in_order)
    monkeypatch.setattr(source._exits, "follow", follow_and_lose)
    verdict = find_proved_fault(source.look())
    assert (verdict.cause, verdict.culprits) == ("crashed", (1,))


@pytest.mark.parametrize(
    ("signals", "cause", "culprits"),
    [((9, 15, 9), "crashed", (0,)), ((9, 9, 15), "crashed", (0, 1)), ((15, 9, 9), "cancelled", ())],
)
def test_a_kill_that_follows_a_sigterm_is_the_launchers(tmp_path, signals, cause, culprits):
    ranks, source = start_ranks(tmp_path, 3), JournalSource(JournalFolder(tmp_path))
    source.look()
    for rank, signal in zip(ranks, signals, strict=True):
        rank.send_signal(signal), rank.wait(30)
    verdict = find_proved_fault(source.look())
    assert (verdict.cause, verdict.culprits) == (cause, culprits)


def test_a_rank_that_began_to_exit_first_is_first_though_another_was_gone_before_it(tmp_path):
    slow, quick = (subprocess.Popen(["sleep", "60"]) for _ in range(2))
    exits, processes = Exits(), [Process.of(slow.pid), Process.of(quick.pid)]
    pipe = hold_exit_pipe(tmp_path / "0")  # for the slow one, whose exit closes this early
    for number, process in enumerate(processes):
        exits.follow(process, tmp_path / str(number))
    os.close(pipe)
    for child in (quick, slow):
        child.kill(), child.wait(30)
    assert exits.first() == processes[0]
