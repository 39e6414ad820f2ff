"""Digests, notes and memory from several hosts give each finding once."""

import json
import math

import pytest

from ddp_watchdog.model.evidence import RankSnapshot
from ddp_watchdog.model.training import (
    PATIENCE_IF_AVERAGED,
    PATIENCE_IF_BYPASSED,
    PATIENCE_UNDER_NO_SYNC,
    Account,
    Digest,
    Model,
    NonFinite,
    SameOrder,
)
from ddp_watchdog.model.trends import Limit, Reading
from simulation import USERS_LINE, Host, NoReadings, simulate

pytestmark = pytest.mark.usefixtures("strict_running_checks")

STEPS_PER_S = 10
MIB = 1 << 20


class Notes(NoReadings):
    """`notes_at(rank, updates)` gives a rank's notes, and `bytes_at(rank, now_s)` its memory."""

    def __init__(self, notes_at, bytes_at, limit):
        self._notes_at, self._bytes_at, self._limit = notes_at, bytes_at, limit
        self._read = {}

    def new_notes(self, rank):
        first, self._read[rank] = self._read.get(rank, 0), int(self.clock.now * STEPS_PER_S)
        return [note for n in range(first, self._read[rank]) for note in self._notes_at(rank, n)]

    def reading(self, rank):
        used = int(self._bytes_at(rank, self.clock.now))
        if self._limit is Limit.GPU:
            return Reading(Account(self.clock.now, gpu_bytes=used))
        return Reading(Account(self.clock.now), resident_bytes=used)

    def free_bytes(self, rank, limit):
        return int(1000 * MIB - self._bytes_at(rank, self.clock.now))


def findings(folder, notes_at=lambda *_: [], bytes_at=lambda *_: 0, limit=Limit.HOST, **options):
    def script(rank):
        return lambda now_s: [RankSnapshot(rank, progress=now_s, step=int(now_s * STEPS_PER_S))]

    hosts = [Host(script(rank), running=Notes(notes_at, bytes_at, limit)) for rank in range(3)]
    assert simulate(*hosts, run_dir=folder, **options).conclusion is None
    path = folder / "findings.jsonl"
    found = list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
    assert len(found) == sum(len(host.said) for host in hosts)
    return found


def digests(differs=lambda *_: False, inputs="{} {}".format, every=(1, 1, 1), patience=None):
    """The second of two parameters is the rank's own where it `differs`."""

    def notes_at(rank, updates):
        weights = f"{updates:08x}{rank + 1 if differs(rank, updates) else 0:08x}"
        batch, waits = inputs(rank, updates), patience or PATIENCE_IF_AVERAGED
        digest = Digest("m", 3, updates, updates, weights, batch, waits, 0.1)
        names = [Model("m", ("first", "second"), USERS_LINE)] if (rank, updates) == (0, 0) else []
        return names + ([] if updates % every[rank] else [digest])

    return notes_at


def test_equal_replicas_with_their_own_data_are_no_finding(tmp_path):
    assert findings(tmp_path, digests()) == []


def test_a_difference_has_its_rank_step_and_parameter(tmp_path):
    (found,) = findings(tmp_path, digests(lambda rank, updates: rank == 2 and updates >= 137))
    assert (found["kind"], found["ranks"], found["step"]) == ("diverged", [2], 137)
    assert (found["where"], found["why"], found["share"]) == (vars(USERS_LINE), None, None)
    assert found["summary"].endswith("at step 137. The one parameter that differs is second.")


def test_ranks_that_space_their_digests_differently_still_meet_through_a_lagging_folder(tmp_path):
    notes_at = digests(lambda rank, updates: rank == 1 and updates >= 137, every=(1, 16, 4))
    (found,) = findings(tmp_path, notes_at, lag_s=10)
    assert found["ranks"] == [1] and "between steps 129 and 144" in found["summary"]


def test_a_difference_that_passes_is_no_finding(tmp_path):
    assert findings(tmp_path, digests(lambda rank, updates: rank and updates % 3)) == []


@pytest.mark.parametrize(
    ("patience", "period"), [(PATIENCE_IF_BYPASSED, 50), (PATIENCE_UNDER_NO_SYNC, 300)]
)
def test_replicas_that_the_program_averages_itself_are_no_finding(tmp_path, patience, period):
    notes_at = digests(lambda _, updates: updates % period, patience=patience)
    assert findings(tmp_path, notes_at) == []


@pytest.mark.parametrize(
    ("patience", "cure"), [(PATIENCE_IF_BYPASSED, "wrapper"), (PATIENCE_UNDER_NO_SYNC, "no_sync")]
)
def test_replicas_that_nothing_averages_are_all_named(tmp_path, patience, cure):
    (found,) = findings(tmp_path, digests(lambda _, updates: updates, patience=patience))
    assert (found["ranks"], found["step"]) == ([0, 1, 2], 1) and cure in found["advice"][0]


def test_only_the_ranks_that_share_their_batches_are_named(tmp_path):
    (found,) = findings(tmp_path, digests(inputs=lambda rank, updates: f"{rank % 2} {updates}"))
    assert (found["kind"], found["ranks"]) == ("same_data", [0, 2])


@pytest.mark.parametrize(
    ("steps", "is_sampled", "ranks"),
    [((61, 61, 60), True, [2]), ((60, 60, 60), False, [0, 1, 2]), ((60, 60, 60), True, [])],
)
def test_a_nan_is_put_where_it_was_first_although_that_host_says_so_last(
    tmp_path, steps, is_sampled, ranks
):
    def notes_at(rank, updates):
        note = NonFinite("m", 3, steps[rank], is_sampled, None)
        return [note] if updates == 61 + 4 * rank else []

    (found,) = findings(tmp_path, notes_at)
    assert (found["kind"], found["ranks"], found["step"]) == ("nonfinite", ranks, 60)


def test_a_repeated_order_is_one_finding_for_all_hosts(tmp_path):
    note = SameOrder("DistributedSampler", 33, USERS_LINE)
    (found,) = findings(tmp_path, lambda rank, updates: [note] if updates == 33 + rank else [])
    assert (found["kind"], found["ranks"]) == ("same_order", [0, 1, 2])
    assert "set_epoch" in found["advice"][0]


@pytest.mark.parametrize("limit", [Limit.HOST, Limit.GPU])
def test_a_leak_has_its_rate_and_the_time_left(tmp_path, limit):
    (found,) = findings(
        tmp_path, bytes_at=lambda r, now_s: 20 * MIB * now_s * (r == 1), limit=limit
    )
    assert (found["kind"], found["ranks"]) == ("memory", [1])
    assert "grows by 20 MiB a second" in found["summary"]
    left_s = int(found["summary"].split("about ")[1].split()[0])
    assert left_s == pytest.approx(50 - found["step"] / STEPS_PER_S, abs=1) and left_s >= 25


def test_a_slow_leak_under_noise_is_found_in_good_time(tmp_path):
    def bytes_at(rank, now_s):
        return MIB * (now_s + 10 * math.sin(now_s))

    (found,) = findings(tmp_path, bytes_at=bytes_at, until_s=450)
    assert found["ranks"] == [0, 1, 2]


@pytest.mark.parametrize(
    "mebibytes",
    [lambda s: 10 * min(s, 20), lambda s: 900 * (s > 9), lambda s: 900 * (s % 4) / 4, lambda s: s],
    ids=["a cache that fills", "one large buffer", "a sawtooth", "far from the limit"],
)
def test_other_growth_is_no_finding(tmp_path, mebibytes):
    assert findings(tmp_path, bytes_at=lambda _, now_s: MIB * mebibytes(now_s), until_s=90) == []
