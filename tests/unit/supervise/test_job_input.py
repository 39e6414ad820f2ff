"""Every attempt gets the job's standard input from its beginning."""

import os
import subprocess

from ddp_watchdog.supervise import job_input
from ddp_watchdog.supervise.job_input import JobInput


def attempt(given, *command):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as launcher:
        given.feed(launcher)
        output, launcher.stdin = launcher.stdout.read(), None  # `given` closes the input
    given.stop()
    return output


def test_a_file_is_read_again_from_where_the_job_found_it(tmp_path):
    (path := tmp_path / "list").write_bytes(b"taken\n" + (content := os.urandom(300_000)))
    with path.open("rb", buffering=0) as file:
        file.readline()
        given = JobInput(True, file.fileno())
        assert attempt(given, "head", "-c", "9") == content[:9]
        assert attempt(given, "cat") == content


def test_a_pipe_gives_what_was_read_and_then_the_rest():
    reading, writing = os.pipe()
    given = JobInput(True, reading)
    os.write(writing, b"first\n")
    for _ in range(2):  # while the pipe is silent
        assert attempt(given, "head", "-n", "1") == b"first\n"
    os.write(writing, b"second\n")
    os.close(writing)
    assert attempt(given, "cat") == b"first\nsecond\n"
    assert not given.is_lost


def test_a_pipe_past_the_limit_reaches_its_attempt_whole_and_is_then_lost(monkeypatch):
    monkeypatch.setattr(job_input, "MOST_KEPT_BYTES", 100_000)
    with subprocess.Popen(["seq", "100000"], stdout=subprocess.PIPE) as source:
        given = JobInput(True, source.stdout.fileno())
        assert attempt(given, "cat").split() == [b"%d" % n for n in range(1, 100_001)]
    assert given.is_lost


def test_what_is_typed_reaches_a_standby_once_it_runs():
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"yes\n")
    assert attempt(JobInput(True, terminal), "head", "-n", "1") == b"yes\n"
