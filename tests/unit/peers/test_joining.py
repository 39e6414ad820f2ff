"""How hosts that were started one by one find their job's folder."""

from dataclasses import replace

from ddp_watchdog.journal.folder import Identity, Joined
from ddp_watchdog.model.route import Route
from ddp_watchdog.peers.joining import Joining
from simulation import Clock, MemoryMailbox


class Host:
    def __init__(self, records, rank, attempt, store="n1:29500"):
        folders = {"run_dir": f"/home/runs/{attempt}", "job_folder": f"/home/runs/.live/{attempt}"}
        self.settings = Identity(rank, 4, f"n{rank + 1}", 0, 0, hang_timeout_s=9, **folders)
        self.settings = replace(self.settings, attempt=attempt, route=Route(store=store))
        names = frozenset({self.settings.host, f"10.0.0.{rank + 1}"})
        self.joining = Joining(MemoryMailbox(records, Clock(1)), names)

    def step(self):
        return self.joining.step(self.settings)

    def asks(self, first):
        self.step()
        first.step()
        return self.step()


def test_a_host_takes_over_rank_zeros_folders_however_it_spells_the_address():
    for store in ("n1:29500", "n1.cluster.example:29500", "10.0.0.1:29500"):
        records = {}
        first, other = Host(records, 0, "a", "localhost:29500"), Host(records, 2, "b", store)
        joined = other.asks(first).apply(other.settings)
        assert joined == replace(first.settings, rank=2, host="n3", route=other.settings.route)
        other.joining.leave()
        assert records == {}


def test_a_named_run_folder_is_kept_wherever_it_is_mounted():
    own = Identity(2, 4, "n3", 0, 0, "/mnt/run", 9, job_folder="/mnt/run/live/b")
    joined = Joined("a", "other-name").apply(own)
    assert (joined.run_dir, joined.job_folder) == ("/mnt/run", "/mnt/run/live/a")


def test_another_job_with_the_same_port_and_size_is_not_taken_in():
    records = {}
    assert Host(records, 2, "b", "n7:29500").asks(Host(records, 0, "a")) is None


def test_what_an_earlier_attempt_left_or_still_runs_gives_no_answer():
    records = {}
    old_first, again = Host(records, 0, "old"), Host(records, 2, "c")
    assert Host(records, 2, "b").asks(old_first).attempt == "old"
    assert again.asks(old_first) is None
    assert again.asks(Host(records, 0, "new")).attempt == "new"
