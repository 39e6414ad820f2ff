"""A slow job gets one finding, on one host or several, and a healthy one like it gets none."""

import bisect
import json
import math
import random
from collections import defaultdict

import pytest

from ddp_watchdog.diagnosis.running.history import History
from ddp_watchdog.model.evidence import ANY, Counts, Frame, RankSnapshot, Traffic
from ddp_watchdog.model.training import Account, Round
from ddp_watchdog.model.trends import Doing, HostTrends, Line, Link, Profile, Reading, Samples
from simulation import USERS_LINE, Host, MemoryMailbox, NoReadings, simulate

pytestmark = pytest.mark.usefixtures("strict_running_checks")

TOGETHER, APART = [[0, 1, 2]], [[0], [1], [2]]
SHARED_LINE = Frame("/project/train.py", 10, "main")
USUAL_S = 0.1


class Job:
    """In each step a rank works, waits for the last one, and then waits for its own link.

    What a rank works beyond `USUAL_S` goes to `USERS_LINE`, and to the account named in `spent_on`.
    """

    def __init__(self, layout, work_s, link_s=lambda rank: 0.002, until_s=40, **options):
        self.layout, self.until_s, self.options = layout, until_s, options
        ranks = [rank for host in layout for rank in host]
        self.ends, self.waited, self.extra = (defaultdict(lambda: [0.0]) for _ in range(3))
        while (now_s := min(self.ends[rank][-1] for rank in ranks)) < until_s:
            works = {rank: work_s(rank, now_s) for rank in ranks}
            last = max(self.ends[rank][-1] + works[rank] for rank in ranks)
            for rank in ranks:
                arrival = self.ends[rank][-1] + works[rank]
                self.ends[rank].append(last + link_s(rank))
                self.waited[rank].append(self.waited[rank][-1] + last + link_s(rank) - arrival)
                self.extra[rank].append(self.extra[rank][-1] + max(works[rank] - USUAL_S, 0))
        self.hosts = [
            Host(lambda now_s, own=own: self._ranks(own, now_s), running=Readings(self, own))
            for own in layout
        ]

    def done(self, rank, now_s):
        return bisect.bisect_right(self.ends[rank], now_s) - 1

    def _ranks(self, own, now_s):
        traffic = self.options.get("traffic", lambda *_: {})
        steps = {rank: self.done(rank, now_s) for rank in own}
        trains = self.options.get("trains", True)
        return [
            RankSnapshot(
                r,
                progress=n,
                step=min(n + 1, self.options.get("last_step", n + 1)) if trains else None,
                traffic=traffic(r, n),
                counts={"world": Counts(n, n)},
            )
            for r, n in steps.items()
        ]

    def findings(self, folder, **options):
        ended = simulate(
            *self.hosts, timeout_s=999, until_s=self.until_s, run_dir=folder, **options
        )
        assert ended.conclusion is None
        path = folder / "findings.jsonl"
        found = list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
        said = [
            line for host in self.hosts for line in host.said if "slow" in line or "every" in line
        ]
        assert [line.splitlines()[0] for line in said] == [
            f"ddp: warning: {finding['summary']}" for finding in found
        ]
        return found

    def named(self, folder, **options):
        return [(found["ranks"], found["why"]) for found in self.findings(folder, **options)]


class Readings(NoReadings):
    def __init__(self, job, ranks):
        self._job, self._ranks = job, ranks
        self.requests = 0

    def reading(self, rank):
        job, options = self._job, self._job.options
        done = job.done(rank, self.clock.now)
        spent = {options.get("spent_on"): job.extra[rank][done]}
        account = Account(
            at=job.ends[rank][done],
            waited_s=job.waited[rank][done] * (rank not in options.get("polls", ())),
            input_s=spent.get("input", 0.0),
            gc_s=spent.get("gc", 0.0),
            gpu_idle_s=0.0 if "gpu" in spent else job.extra[rank][done],
            failed_polls=done * (rank in options.get("polls", ())),
            on_gpu=options.get("on_gpu", False),
        )
        return Reading(account, spent.get("cpu", 0.0), is_bound=options.get("is_bound", False))

    def start_sampling(self, request):
        self.requests += 1
        began_s, seconds = self.clock.now, request.seconds
        return lambda: (
            self._samples(request, began_s) if self.clock.now > began_s + seconds else None
        )

    def _samples(self, request, began_s):
        job, place = self._job, self._job.layout.index(self._ranks)
        profiles, rounds = {}, {}
        for rank in self._ranks:
            first, last = (job.done(rank, at_s) for at_s in (began_s, began_s + request.seconds))
            share = (job.extra[rank][last] - job.extra[rank][first]) / request.seconds
            doing = Doing.INPUT if job.options.get("spent_on") == "input" else Doing.CODE
            usual = Line(SHARED_LINE, Doing.CODE, (last - first) * USUAL_S / request.seconds)
            extra = Line(USERS_LINE, job.options.get("doing", doing), share)
            profiles[rank] = Profile((usual, extra))
            waited = job.waited[rank]
            steps = range(max(last - 128, 0) + 1, last + 1)
            rounds[rank] = {step: Round(waited[step] - waited[step - 1]) for step in steps}
        in_transit = 0.7 * (place == job.options.get("slow_sender"))
        links = (Link("10.0.0.0", in_transit, 1e6, 1e-4),)
        address = f"10.0.0.{place}"
        return Samples(request.id, f"n{place + 1}", profiles, rounds, links, in_transit, (address,))


def one_slow(slow=1, extra_s=0.1, since_s=0):
    return lambda rank, now_s: USUAL_S + extra_s * (rank == slow and now_s >= since_s)


@pytest.mark.parametrize(
    ("layout", "work_s", "ranks"),
    [
        (TOGETHER, [0.1, 0.2, 0.1], [1]),
        (APART, [0.1, 0.1, 0.2], [2]),
        (APART, [0.12, 0.1, 0.1], [0]),
        ([[0], [1]], [1.0, 2.0], [1]),
        ([[0, 1], [2, 3]], [0.1, 0.1, 0.21, 0.2], [2, 3]),
        ([[0, 1], [2, 3]], [0.02, 0.06, 0.2, 0.02], [2]),
        (TOGETHER, [0.1, 0.2, 0.2], [1, 2]),
    ],
    ids=[
        "one host",
        "alone",
        "the judge",
        "long steps",
        "a host",
        "not the second",
        "two of three",
    ],
)
def test_the_slow_ranks_are_named_once(tmp_path, layout, work_s, ranks):
    assert Job(layout, lambda rank, _: work_s[rank]).named(tmp_path) == [(ranks, "code")]


def test_the_finding_has_the_cost_the_host_and_the_line(tmp_path):
    (finding,) = Job(APART, one_slow(), spent_on="input").findings(tmp_path)
    assert finding["share"] == pytest.approx(0.495, abs=0.006)  # 0.1 s of a step of 0.202 s
    assert finding["where"] == vars(USERS_LINE)
    assert finding["summary"].startswith("rank 1 on host n2 is slow, and costs the job 50%")
    assert finding["summary"].endswith("than the others at data.py:88 in load, reading its input.")


@pytest.mark.parametrize("why", ["input", "gc", "cpu", "gpu", "code"])
def test_each_reason_is_told_from_the_others_on_a_gpu(tmp_path, why):
    assert Job(APART, one_slow(), spent_on=why, on_gpu=True).named(tmp_path) == [([1], why)]


@pytest.mark.parametrize("layout", [TOGETHER, APART])
@pytest.mark.parametrize("since_s", [0, 100.3])
def test_it_is_named_within_ten_seconds(tmp_path, layout, since_s):
    job = Job(layout, one_slow(since_s=since_s), until_s=since_s + 10)
    assert job.named(tmp_path) == [([1], "code")]


def test_a_slow_evaluation_after_the_last_step_is_found_too(tmp_path):
    job = Job(TOGETHER, one_slow(since_s=10), until_s=90, last_step=50)
    assert job.named(tmp_path) == [([1], "code")]


def test_a_slowdown_that_moves_names_each_rank_once(tmp_path):
    job = Job(APART, lambda rank, now_s: 0.1 + 0.1 * (rank == 1 + now_s // 15 % 2), until_s=200)
    assert job.named(tmp_path) == [([1], "code"), ([2], "code")]


def test_ranks_that_are_late_in_turns_are_named_together(tmp_path):
    job = Job(APART, lambda rank, now_s: 0.1 + 0.2 * (rank == round(now_s / 0.302) % 3))
    assert job.named(tmp_path) == [([0, 1, 2], "code")]


def test_a_pause_that_comes_every_twenty_seconds_is_found(tmp_path):
    work_s = lambda rank, now_s: 6 if rank == 2 and now_s % 20 < 0.102 else 0.1  # noqa: E731
    assert Job(TOGETHER, work_s, until_s=260).named(tmp_path) == [([2], "code")]


def test_a_rank_is_named_through_a_lagging_folder(tmp_path):
    job = Job(APART, one_slow(since_s=50), until_s=420)
    assert job.named(tmp_path, lag_s=60) == [([1], "code")]


@pytest.mark.parametrize(("why", "is_bound"), [("input", False), ("cpu", True)])
def test_what_all_ranks_wait_for_names_them_all(tmp_path, why, is_bound):
    job = Job(APART, lambda *_: 0.3, spent_on=why, is_bound=is_bound)
    assert job.named(tmp_path) == [([0, 1, 2], why)]


def test_a_slow_link_blames_no_rank(tmp_path):
    job = Job(APART, lambda *_: 0.1, [0.0, 0.0, 0.3].__getitem__, slow_sender=2)
    (finding,) = job.findings(tmp_path)
    assert (finding["ranks"], finding["why"]) == ([], "network")
    assert "Data from n3 to n1" in finding["summary"]


def test_without_evidence_the_network_is_not_blamed_and_is_seldom_looked_at(tmp_path):
    job = Job(APART, lambda *_: 0.1, lambda _: 0.3, until_s=600)
    assert job.named(tmp_path) == []
    assert job.hosts[0].running.requests <= 8


def _from_any(rank, calls):
    return {ANY: Traffic(0, calls, calls)} if rank == 0 else {}


LOOK_ALIKES = {
    "one pause": (lambda rank, now_s: 9.0 if rank == 1 and 20 <= now_s < 20.102 else 0.1, {}),
    "two pauses": (lambda r, now_s: 3.0 if r == 0 and 9 <= now_s < 12.1 else 0.1, {}),
    "a core that is slower for a while": (
        lambda r, now_s: (
            0.05 + (r == 1 and 20 < now_s < 31) * (0.013 + 0.005 * math.sin(2 * now_s))
        ),
        {},
    ),
    "a little": (lambda rank, _: 0.1 + 0.004 * rank, {}),
    "a manager": (lambda rank, _: 0.2 if rank else 0.05, {"trains": False}),
    "a busier worker": (lambda r, _: (0.01, 0.1, 0.2)[r], {"trains": False, "traffic": _from_any}),
    "a rank that polls": (lambda *_: 0.1, {"polls": [1], "link_s": lambda _: 0.2}),
    "a wait that is not counted": (one_slow(), {"doing": Doing.WAITING}),
    "unbound ranks on a full host": (lambda *_: 0.3, {"spent_on": "cpu"}),
}


@pytest.mark.parametrize("layout", [TOGETHER, APART])
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_nobody_is_named_in_a_look_alike(tmp_path, name, layout):
    work_s, options = LOOK_ALIKES[name]
    assert Job(layout, work_s, until_s=60, **options).named(tmp_path) == []


def test_a_manager_with_one_worker_is_no_finding(tmp_path):
    assert Job([[0, 1]], lambda rank, _: 0.2 if rank else 0.01, trains=False).named(tmp_path) == []


def test_a_stage_whose_messages_pile_up_is_not_blamed_for_never_waiting(tmp_path):
    def traffic(rank, calls):
        sent = {rank + 1: Traffic(sent=calls * (1 if rank else 2))} if rank < 4 else {}
        return sent | ({rank - 1: Traffic(0, calls, calls)} if rank else {})

    job = Job([range(5)], lambda rank, _: 0.2 if rank < 2 else 0.1, trains=False, traffic=traffic)
    assert job.named(tmp_path) == [([1], "code")]


@pytest.mark.parametrize("lag_s", [0, 7, 20])
def test_records_of_different_moments_name_nobody_when_all_ranks_change_pace(tmp_path, lag_s):
    job = Job(APART, lambda _, now_s: 0.01 if now_s // 15 % 2 else 0.4, lambda _: 0.1, until_s=120)
    job.hosts[1].frozen = (22, 41)
    assert job.named(tmp_path, lag_s=lag_s) == []


@pytest.mark.parametrize("step_s", [0.05, 0.7])
@pytest.mark.parametrize("seed", range(3))
def test_noise_names_nobody(tmp_path, seed, step_s):
    noise = random.Random(seed)
    work_s = lambda *_: step_s * noise.uniform(0.6, 1.4)  # noqa: E731
    assert Job([[0, 1]], work_s, until_s=600 * step_s).named(tmp_path) == []


def test_nobody_is_named_while_a_host_with_a_slower_rank_is_unheard(tmp_path):
    job = Job(APART, lambda rank, _: (0.01, 0.1, 0.2)[rank])
    job.hosts[2].frozen = (0, job.until_s)
    assert job.named(tmp_path) == []


def test_many_hosts_cost_few_reads(tmp_path, monkeypatch):
    kinds, read = [], MemoryMailbox.read
    monkeypatch.setattr(MemoryMailbox, "read", lambda *a: kinds.append(a[3]) or read(*a))
    job = Job([[rank] for rank in range(24)], one_slow(17), until_s=45)
    assert job.named(tmp_path) == [([17], "code")]
    assert kinds.count(HostTrends) <= 16 * job.until_s


def test_a_monitor_that_is_started_again_repeats_nothing(tmp_path):
    assert len(Job(TOGETHER, one_slow()).findings(tmp_path)) == 1
    simulate(*(again := Job(TOGETHER, one_slow())).hosts, run_dir=tmp_path)
    assert again.hosts[0].said == []


def test_a_history_stays_small_and_covers_the_whole_run():
    history = History()
    for look in range(1, 5001):
        history.add(RankSnapshot(0), Reading(Account(look / 2, look / 8)), look / 2)
    assert len(history._marks) < 200 and len(history.timeline()) <= 120
    assert sum(part.seconds for part in history.timeline()) == 2499.5
    assert {part.waited for part in history.timeline()} == {0.25}


def test_the_timeline_goes_on_when_the_steps_begin_again_between_two_waits():
    history = History()
    for now_s, (step, at) in enumerate([(5, 1), (6, 2), (2, 2), (3, 4), (4, 5)], start=1):
        history.add(RankSnapshot(0, step=step), Reading(Account(at, at / 2)), now_s)
    assert [part[:2] for part in history.timeline()] == [(1, 0.5), (2, 0.5), (1, 0.5)]
