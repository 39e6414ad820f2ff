"""What a blocked process waits for, read from the kernel."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from ddp_watchdog.system.descriptors import OpenFiles
from ddp_watchdog.system.processes import Process
from ddp_watchdog.system.stacks import sample_rank
from ddp_watchdog.system.waits import wait_of
from launching import PROGRAMS, QUICK
from verdicts import FAULTS, SHORT, assert_verdict

WAYS = (
    *("socket_read", "socket_with_a_timeout", "socket_in_an_event_loop", "local_socket"),
    *("pipe", "own_pipe", "named_pipe", "flock", "record_lock", "thread_at_a_lock"),
    *("child", "pool", "event", "event_with_a_timeout", "sleep", "sleep_in_c", "polling_loop"),
    *("prompt", "prompt_with_a_timeout", "password", "stdin_is_a_pipe", "scanf_from_a_socket"),
    *("socket_with_the_number_of_stdin", "unread_terminal"),
)


@pytest.mark.parametrize("way", WAYS)
def test_a_wait_is_named_also_after_a_pause_has_interrupted_it(tmp_path, way):
    command = [sys.executable, PROGRAMS / "waits.py", way]
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=tmp_path, **options) as child:
        try:
            kind, words = child.stdout.readline().rstrip("\n").split("\t")
            for native_samples in (1, 0):
                deadline = time.monotonic() + 10
                while True:  # it takes a moment to get from its message to the wait
                    wait = sample_rank(Process.of(child.pid), native_samples, late=True).waits_on
                    if wait and wait.kind == kind and words in wait.detail:
                        break
                    assert time.monotonic() < deadline, wait
        finally:
            os.killpg(child.pid, signal.SIGKILL)


@pytest.mark.parametrize("command", ["cat", "stty -echo", "sh -c 'kill -STOP $$'"])
def test_a_process_that_its_terminal_stopped_is_told_from_one_that_a_signal_did(command):
    ours, terminal = os.openpty()
    script = f"set -m; {command} </dev/tty & echo $!; exec sleep 600"
    with subprocess.Popen(
        ["setsid", "--ctty", "sh", "-c", script], stdin=terminal, stdout=subprocess.PIPE
    ) as shell:
        process = Process.of(int(shell.stdout.readline()))
        try:
            deadline = time.monotonic() + 10
            while process.state() != "T":
                assert time.monotonic() < deadline
                time.sleep(0.01)
            wait = wait_of(process, OpenFiles())
        finally:
            process.send(signal.SIGKILL)
            shell.kill()
            os.close(ours)
            os.close(terminal)
    assert (wait and wait.kind) == (None if "STOP" in command else "input")


@contextlib.contextmanager
def frozen_file_system(folder):
    """A file system in user space, whose server stops answering as a dead NFS server would."""
    if os.geteuid() != 0 or not shutil.which("bindfs"):
        pytest.skip("needs root and bindfs")
    for name in ("disk", "mounted"):
        (folder / name).mkdir()
    (folder / "data").symlink_to("mounted")
    with subprocess.Popen(["bindfs", "-f", folder / "disk", folder / "mounted"]) as server:
        try:
            while not os.path.ismount(folder / "mounted"):
                assert server.poll() is None
                time.sleep(0.02)
            server.send_signal(signal.SIGSTOP)
            yield
        finally:
            server.kill()
            subprocess.run(
                ["umount", "--lazy", "--no-canonicalize", folder / "mounted"], check=False
            )


@pytest.mark.slow
def test_the_chain_leads_through_the_loader_worker_to_the_file(start, tmp_path):
    with frozen_file_system(tmp_path):
        job = start([FAULTS, "loader_reads_a_file"], ranks=2, env=SHORT | QUICK)
        report = assert_verdict(job, "stalled", [1])
    rank = report["ranks"][1]
    (worker,) = (child for child in rank["children"] if child["waits_on"]["kind"] == "file")
    assert rank["waits_on"] == {"kind": "child", "detail": f"loader worker 2 (pid {worker['pid']})"}
    file = f"the file {tmp_path}/data/2.npy on fuse"
    assert f"its loader worker 2 (pid {worker['pid']}), which waits for {file}" in report["summary"]
    assert file in report["advice"][0]
    assert report["ranks"][0]["waits_on"] is None
