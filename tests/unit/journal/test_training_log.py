"""Notes and times get from a rank to its monitor, and a full ring loses only the oldest."""

import gc
import json
import signal
import threading

import pytest

from ddp_watchdog.journal.folder import JournalFolder
from ddp_watchdog.journal.reader import JournalReader
from ddp_watchdog.journal.writer import Journal, describe
from ddp_watchdog.model.evidence import Kind
from ddp_watchdog.model.training import Round, SameOrder
from ddp_watchdog.rank import gc_time


@pytest.fixture
def ends(tmp_path):
    files = JournalFolder(tmp_path).files(1)
    reader = JournalReader(files)  # it closes the file when it goes
    yield Journal(files, 2), reader.training


def write(journal, steps):
    for step in steps:
        journal.training.write(SameOrder("x" * 1000, step, None))


def steps_in(reader):
    return [json.loads(line)[1][1] for line in reader.new_notes()]


def test_each_note_is_read_once_however_often_the_ring_wraps(ends):
    journal, reader = ends
    for first in range(0, 1000, 100):
        write(journal, steps := range(first, first + 100))
        assert (steps_in(reader), steps_in(reader)) == (list(steps), [])


def test_a_late_reader_gets_the_latest_notes_whole(ends):
    journal, reader = ends
    write(journal, range(1000))
    steps = steps_in(reader)
    assert steps == list(range(steps[0], 1000)) and len(steps) > 150


def test_each_step_has_its_own_times(ends):
    journal, reader = ends
    for step in range(1, 300):
        journal.training.add_gpu_wait(step, 1000)
        journal.training.add_input(0.5)
        journal.training.end_step(step, gc_s=2.0 * step)
    assert reader.steps() == {step: Round(step, 0.5, 2.0) for step in range(173, 300)}
    assert reader.account().on_gpu


def test_only_the_main_threads_calls_count_as_waiting(ends):
    journal, reader = ends

    def receive():
        entry = describe(Kind.RECEIVE, "recv"), 0, 1, 0, 1, 0
        journal.thread_log().fail_poll([entry])
        journal.thread_log().begin(*entry)
        journal.thread_log().end()

    (listener := threading.Thread(target=receive)).start()
    listener.join()
    assert reader.account()[:2] == (0, 0) and reader.account().failed_polls == 0
    receive()
    assert reader.account().waited_s > 0 and reader.account().failed_polls == 1


def test_collections_are_timed_and_swallow_no_signal():
    def interrupt(*_):
        raise TimeoutError

    gc_time.start_measuring()
    before_s, previous = gc_time.total_s(), signal.signal(signal.SIGALRM, interrupt)
    objects = [[] for _ in range(300_000)]
    try:
        with pytest.raises(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            for _ in range(50):
                gc.collect()
    finally:
        signal.signal(signal.SIGALRM, previous)
    gc.collect()
    assert objects and gc_time.total_s() > before_s
