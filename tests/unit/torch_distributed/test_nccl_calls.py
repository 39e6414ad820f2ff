"""Calls on NCCL, with stand-ins for its works and for the GPU's events."""

from concurrent.futures import Future
from types import SimpleNamespace

from ddp_watchdog.journal.folder import JournalFolder
from ddp_watchdog.journal.reader import JournalReader
from ddp_watchdog.journal.writer import Journal, describe
from ddp_watchdog.model.evidence import ANY, Kind
from ddp_watchdog.recorders.torch_distributed import groups, pending


class Rank:
    def __init__(self, folder):
        files = JournalFolder(folder).files(1)
        self.journal, self.reader = Journal(files, 2), JournalReader(files)
        self.group = groups.Group(self.journal.open_channel("world"), [0, 1], on_nccl=True)
        self.calls = pending.PendingCalls(self.journal)

    def issue(self, peer=ANY, reached=True):
        kind, op = (Kind.COLLECTIVE, "allreduce") if peer == ANY else (Kind.RECEIVE, "recv")
        seq = self.group.channel.enter() if peer == ANY else self.journal.post_message(False, peer)
        entry = describe(kind, op), self.group.channel.index, seq, 0, peer, ANY
        call = pending.Pending(entry, self.group, peer != ANY, self.journal.thread_log(), None)
        call.reached, end = lambda: reached, Future()
        work = SimpleNamespace(get_future_result=lambda: end)
        self.calls.add(call, work if peer == ANY else None, ends_by_itself=True)
        return end, work

    def look(self):
        self.calls.look()
        facts = self.reader.read().facts
        return [(c.op, c.seq, c.main) for c in facts["polled"]], facts["counts"]["world"].completed


def test_a_rank_that_has_run_ahead_waits_in_its_oldest_unfinished_call(tmp_path):
    rank = Rank(tmp_path)
    ends = [rank.issue()[0] for _ in range(3)]
    ends[0].set_result(None)
    assert rank.look() == ([("allreduce", 2, True)], 1)
    for end in ends[1:]:
        end.set_result(None)
    assert rank.look() == ([], 3)


def test_a_rank_whose_gpu_has_not_reached_a_call_does_not_wait_in_it(tmp_path):
    rank = Rank(tmp_path)
    rank.issue(reached=False)
    assert rank.look() == ([], 0)
    assert rank.reader.read().facts["gpu_is_behind"]


def test_a_gpu_that_waits_in_an_earlier_call_is_not_behind(tmp_path):
    rank = Rank(tmp_path)
    works = rank.issue(), rank.issue(reached=False)
    assert rank.look() == ([("allreduce", 1, True)], 0), works
    assert not rank.reader.read().facts["gpu_is_behind"]


def test_the_messages_of_a_batch_end_with_its_work(tmp_path):
    rank = Rank(tmp_path)
    end, work = rank.issue(peer=1)
    rank.calls.end_batch(work)
    assert rank.look()[0] == [("recv", 1, True)]
    end.set_result(None)
    assert rank.look()[0] == []
    assert rank.reader.read().facts["traffic"][1].received == 1
