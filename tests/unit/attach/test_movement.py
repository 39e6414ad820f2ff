"""What `ddp attach` takes for a sign that a job moves."""

import mmap
import os

import pytest

from ddp_watchdog.model.evidence import JobSnapshot, RankSnapshot
from ddp_watchdog.model.host_view import STILL_S
from ddp_watchdog.sources.stacks.traffic import SharedMemory
from ddp_watchdog.sources.stacks.watching import WAIT_S, rounds
from ddp_watchdog.system.processes import Process


@pytest.fixture
def segment():
    with mmap.mmap(-1, 4 * mmap.PAGESIZE) as shared:
        shared[0] = 1
        yield shared


@pytest.fixture
def memory(segment):
    return SharedMemory(Process.of(os.getpid()))


@pytest.mark.parametrize("page", [0, 2], ids=["used", "fresh"])
def test_a_write_to_shared_memory_is_seen(segment, memory, page):
    before = memory.digest()
    assert memory.digest() == before
    segment[page * mmap.PAGESIZE] = 2
    assert memory.digest() != before


def test_a_page_that_the_kernel_takes_away_for_a_while_is_no_message(segment, memory):
    before = memory.digest()
    segment.madvise(mmap.MADV_DONTNEED)
    assert memory.digest() == before
    assert segment[0] == 1
    assert memory.digest() == before


class Watched:
    """Source, collector and clock in one, for a job that moves at the given times."""

    def __init__(self, moves_at, look_s, sleeps_until=()):
        self.clock, self.now, self.changed_at = self, 0.0, 0.0
        self.job = JobSnapshot(1, {0: RankSnapshot(0, "n1", 1)})
        self._moves_at, self._look_s, self._seen = moves_at, look_s, None
        self._sleeps_until = sleeps_until

    def moves(self, wait_s=STILL_S):
        return [*rounds(self, self, wait_s)][-1]

    def sleeps_left_s(self):
        return [end - self.now for end in self._sleeps_until]

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def look(self):
        before, self._seen = self._seen, sum(at <= self.now for at in self._moves_at)
        self.now += self._look_s
        if before not in (None, self._seen):
            self.changed_at = self.now


@pytest.mark.parametrize("look_s", [0.05, 1, 3])
def test_ranks_on_their_way_into_a_hang_are_no_progress_however_slow_a_look_is(look_s):
    job = Watched([0.1, 1.2], look_s)
    assert not job.moves()
    assert job.now - job.changed_at >= STILL_S


@pytest.mark.parametrize("look_s", [0.05, 1, 3])
@pytest.mark.parametrize("step_s", [0.1, 1, 1.7, 3.5])
def test_a_job_that_keeps_moving_is_seen_to(look_s, step_s):
    job = Watched([step * step_s for step in range(300)], look_s)
    assert job.moves()


@pytest.mark.parametrize("look_s", [0.05, 1, 3])
@pytest.mark.parametrize("pause_s", [8, 19, 26])
def test_a_pause_is_waited_out_and_no_longer(look_s, pause_s):
    job = Watched([pause_s], look_s)
    assert job.moves(WAIT_S)
    assert job.now < pause_s + 1 + 2 * look_s


@pytest.mark.parametrize("sleeps_until", [[], [6], [3600]], ids=["awake", "polls", "sleeps on"])
def test_a_hang_is_answered_once_the_wait_is_over(sleeps_until):
    job = Watched([], 0.05, sleeps_until)
    assert not job.moves(WAIT_S)
    assert WAIT_S <= job.now < WAIT_S + 1


def test_a_sleep_that_ends_soon_after_the_wait_is_waited_for():
    assert Watched([40], 0.05, sleeps_until=[40, 3600]).moves(WAIT_S)
