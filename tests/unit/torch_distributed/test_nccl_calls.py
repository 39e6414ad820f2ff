"""Following calls on a GPU. The works here act as ProcessGroupNCCL's and ProcessGroupXCCL's do."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch

from ddp_watchdog.journal.folder import JournalFolder
from ddp_watchdog.journal.reader import JournalReader
from ddp_watchdog.journal.writer import Journal, describe
from ddp_watchdog.model import gpu_kinds
from ddp_watchdog.model.evidence import ANY, Kind
from ddp_watchdog.recorders.torch_distributed import gpu, groups, pending
from ddp_watchdog.recorders.torch_distributed.gpu_calls import GpuBackend

SUCCESS, TIMEOUT, COMM_ERROR = range(3)


class NcclWork:
    def __init__(self):
        self.has_run, self.outcome = False, torch.futures.Future()

    def is_completed(self):
        return self.has_run or self.outcome.done()

    def get_future_result(self):
        return self.outcome


class XcclWork(NcclWork):
    def get_future_result(self):
        raise RuntimeError("Work::getFutureResult() not implemented.")


class Rank:
    """Its stream has reached the first `marks_passed` of the events that were recorded on it."""

    def __init__(self, folder):
        files = JournalFolder(folder).files(1)
        self.journal, self.reader = Journal(files, 2), JournalReader(files)
        self.error, self.marks, self.marks_passed = SUCCESS, 0, 1000
        torchs = SimpleNamespace(get_error=lambda: self.error)
        backend = GpuBackend(torch.device("cpu"), lambda _: torchs)
        backend.mark = self.mark
        self.group = groups.Group(self.journal.open_channel("world"), [0, 1], backend)
        self.calls = pending.PendingCalls(self.journal)

    def mark(self):
        self.marks = number = self.marks + 1
        return lambda: number <= self.marks_passed

    def begin(self):
        channel = self.group.channel
        entry = describe(Kind.COLLECTIVE, "allreduce"), channel.index, channel.enter(), 0, ANY, ANY
        call = pending.Pending(entry, self.group, False, self.journal.thread_log(), None)
        self.calls.expect(call)
        return call

    def issue(self, work):
        self.calls.add(self.begin(), work, ends_by_itself=True)
        return work

    def look(self):
        """Returns the numbers of the calls that it waits in, and of the last that has ended."""
        self.calls.look()
        self.facts = self.reader.read().facts
        return [c.seq for c in self.facts["polled"] if c.main], self.facts["counts"]["world"][1]


@pytest.fixture
def rank(tmp_path):
    return Rank(tmp_path)


@pytest.mark.parametrize("kind", [NcclWork, XcclWork])
def test_a_rank_that_has_run_ahead_waits_in_its_oldest_unfinished_call(rank, kind):
    """No outcome ever comes, as under TORCH_NCCL_BLOCKING_WAIT."""
    works = [rank.issue(kind()) for _ in range(3)]
    works[0].has_run = True
    assert rank.look() == ([2], 1)
    works[1].has_run = works[2].has_run = True
    assert rank.look() == ([], 3)


def test_no_work_is_kept_once_outcomes_are_known_to_come(rank):
    rank.issue(NcclWork()).outcome.set_result(SUCCESS)
    work = rank.issue(NcclWork())
    outcome, work = work.outcome, weakref.ref(work)
    assert (work(), rank.look()) == (None, ([2], 1))
    outcome.set_result(SUCCESS)
    assert rank.look() == ([], 2)


def test_the_polling_thread_frees_no_work_while_a_call_may_hang(rank):
    first, second = rank.issue(NcclWork()), rank.issue(NcclWork())
    first.has_run = True
    first = weakref.ref(first)
    for seen, is_freed in ((([2], 1), False), (([], 2), True)):
        assert rank.look() == seen
        gc.collect()  # on the main thread, a look leaves its own frame in a cycle
        assert (first() is None) == is_freed
        second.has_run = True


def test_a_rank_whose_gpu_has_not_reached_a_call_does_not_wait_in_it(rank):
    rank.marks_passed = 0
    rank.issue(NcclWork())
    assert (rank.look(), rank.facts["gpu_is_behind"]) == (([], 0), True)


def test_a_gpu_that_waits_in_an_earlier_call_is_not_behind(rank):
    rank.marks_passed = 1
    rank.issue(None), rank.issue(None)
    assert (rank.look(), rank.facts["gpu_is_behind"]) == (([1], 0), False)


def test_a_gpu_is_seen_to_be_behind_inside_a_blocking_call(rank):
    rank.marks_passed = 0
    rank.begin().open(either=False)
    assert (rank.look(), rank.facts["gpu_is_behind"]) == (([], 0), True)


def test_a_rank_does_not_wait_in_a_batch_that_it_has_yet_to_end(rank):
    rank.begin()
    assert rank.look() == ([], 0)


@pytest.mark.parametrize(("error", "kind"), [(TIMEOUT, "timeout"), (COMM_ERROR, "connection")])
@pytest.mark.parametrize("has_work", [True, False])
def test_a_call_that_nccl_gave_up_stays_unfinished_after_the_abort(rank, error, kind, has_work):
    rank.marks_passed = 1
    work = rank.issue(NcclWork() if has_work else None)
    rank.look()
    rank.error = error
    if work:
        work.outcome.set_result(error)
    assert (rank.look(), rank.facts["library_failure"]) == (([1], 0), kind)
    rank.marks_passed = 2  # the abort releases the kernel
    assert rank.look() == ([1], 0)
    rank.calls.drop_failed()  # the program has caught an error
    assert (rank.look(), rank.facts["library_failure"]) == (([], 0), kind)


def test_a_timeout_that_a_wait_has_raised_is_soon_forgotten(rank, monkeypatch):
    work = rank.issue(NcclWork())
    rank.look()
    work.outcome.set_result(TIMEOUT)
    assert (rank.look(), rank.facts["library_failure"]) == (([1], 0), "timeout")
    monkeypatch.setattr(pending, "_FAILURE_LASTS_S", 0)
    assert (rank.look(), rank.facts["library_failure"]) == (([], 0), "")


def test_after_a_lost_connection_a_rank_waits_in_its_newest_collective(rank):
    rank.issue(NcclWork()).outcome.set_result(SUCCESS)
    works = [rank.issue(NcclWork()) for _ in range(3)]
    works[0].has_run = works[1].has_run = True
    rank.error = COMM_ERROR
    works[0].outcome.set_result(COMM_ERROR)
    assert (rank.look(), rank.facts["library_failure"]) == (([4], 1), "connection")


def test_a_rank_that_is_destroying_its_group_waits_in_its_newest_collective(rank):
    """NCCL's watchdog then gives no outcome, even to the calls that have run."""
    rank.issue(NcclWork()).outcome.set_result(SUCCESS)
    rank.issue(NcclWork()).has_run = True
    rank.issue(NcclWork())
    rank.journal.mark_finalising()
    assert rank.look() == ([3], 1)


def test_a_call_that_ended_before_a_connection_was_lost_has_not_failed(rank):
    rank.marks_passed = 3
    rank.issue(None), rank.issue(None)
    rank.error = COMM_ERROR
    assert rank.look() == ([2], 1)


@pytest.mark.parametrize(
    ("device", "hip", "kind"),
    [("cuda", None, "CUDA"), ("cuda", "7.0", "ROCm"), ("xpu", None, "XPU"), ("mps", None, None)],
)
def test_each_maker_has_its_row(monkeypatch, device, hip, kind):
    monkeypatch.setattr(torch.version, "hip", hip)
    assert gpu.kind_of(torch.device(device)) is gpu_kinds.GPU_KINDS.get(kind)


def test_a_group_on_xccl_is_followed_on_its_gpu(tmp_path, monkeypatch):
    class ProcessGroup:
        group_name, bound_device_id = "1", None

    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda _: "cpu:gloo,xpu:xccl")
    monkeypatch.setattr(torch.distributed, "get_process_group_ranks", lambda _: [0, 1])
    noted = []
    known = groups.Groups(Journal(None, 2), 2, lambda *facts: noted.append(facts))
    group = known.find(ProcessGroup(), "xpu")
    assert groups.libraries_in("xccl") == ["XCCL"]
    assert group.gpu and group.channel.name.endswith("(XCCL)")
    assert noted == [("XCCL", torch.device("xpu"))]


def test_a_capture_is_wrapped_once_although_the_process_has_two_gpus(monkeypatch):
    """Two wrappers would each take the same lock."""

    class Graph:
        def capture_begin(self):
            pass

        def capture_end(self):
            pass

    begin = Graph.capture_begin
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    for index in (6, 7):
        gpu.notice_captures(torch.device("cuda", index))
    assert Graph.capture_begin.__wrapped__ is begin
    (graph := Graph()).capture_begin()
    assert gpu.is_any_capturing()
    graph.capture_end()
    assert not gpu.is_any_capturing()


def test_an_event_is_used_again_and_never_destroyed():
    marks = [gpu.mark(torch.device("cpu")) for _ in range(2)]
    events = [weakref.ref(mark._event) for mark in marks]
    assert events[0]() is not events[1]()
    marks.clear()
    assert all(event() for event in events)
    assert gpu.mark(torch.device("cpu"))._event in [event() for event in events]
