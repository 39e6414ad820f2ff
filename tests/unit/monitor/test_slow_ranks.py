"""A slow rank is named across hosts, and a healthy job that looks like it is left alone."""

import bisect
import itertools
import random
import re

import pytest

from ddp_watchdog.model.evidence import Counts, RankSnapshot, Traffic
from ddp_watchdog.peers.status import PaceOnly
from simulation import Host, MemoryMailbox, simulate

UNTIL_S = 60


def hosts_of(layout, work_s, link_s=lambda rank: 0.01, until_s=UNTIL_S, fields=lambda *_: {}):
    """In each step a rank works, waits for the last one, and then waits for its own link."""
    ranks = [rank for host in layout for rank in host]
    ends, waited = {rank: [0.0] for rank in ranks}, {rank: [0.0] for rank in ranks}
    while (now_s := min(times[-1] for times in ends.values())) < until_s:
        arrivals = {rank: ends[rank][-1] + work_s(rank, now_s) for rank in ranks}
        for rank in ranks:
            ends[rank].append(max(arrivals.values()) + link_s(rank))
            waited[rank].append(waited[rank][-1] + ends[rank][-1] - arrivals[rank])

    def snapshot(rank, now_s):
        calls = bisect.bisect_right(ends[rank], now_s) - 1
        facts = {"counts": {"world": Counts(calls, calls)}, "waited_s": waited[rank][calls]}
        return RankSnapshot(rank, progress=calls, **facts | fields(rank, calls))

    return [Host(lambda now_s, own=own: [snapshot(rank, now_s) for rank in own]) for own in layout]


def said(hosts, until_s=UNTIL_S, **options):
    assert simulate(*hosts, timeout_s=300, until_s=until_s, **options).conclusion is None
    return [line for host in hosts for line in host.said]


def named(lines):
    return [re.match(r"ddp: warning: (rank \d+ on host \w+) is slow", line)[1] for line in lines]


APART = [[0], [1], [2]]


@pytest.mark.parametrize(
    ("layout", "work_s", "name"),
    [
        (APART, [0.1, 0.1, 0.2], "rank 2 on host n3"),
        (APART, [0.15, 0.1, 0.1], "rank 0 on host n1"),
        ([[0], [1]], [1.0, 2.0], "rank 1 on host n2"),
        ([[0, 1], [2, 3]], [0.1, 0.1, 0.1, 0.2], "rank 3 on host n2"),
        ([[0, 1], [2, 3]], [0.1, 0.1, 0.21, 0.2], "rank 2 on host n2"),
        ([[0, 1], [2, 3]], [0.02, 0.1, 0.2, 0.02], "rank 2 on host n2"),
    ],
    ids=["alone", "the judge", "long steps", "in company", "a whole host", "not each host's last"],
)
def test_the_slow_rank_is_named_once(layout, work_s, name):
    assert named(said(hosts_of(layout, lambda rank, _: work_s[rank]))) == [name]


def test_the_warning_gives_the_cost():
    (line,) = said(hosts_of(APART, lambda rank, _: 0.2 if rank == 1 else 0.1))
    cost_s, length_s = map(float, re.search(r"others (\S+) s of (\S+) s", line).groups())
    # A step of 0.21 s holds 0.1 s of waiting. Either end of the span may cut a step, and both
    # figures are rounded for printing.
    assert cost_s / length_s == pytest.approx(0.48, abs=0.05)


def test_a_rank_that_slows_down_later_is_named_through_a_lagging_folder():
    hosts = hosts_of(APART, lambda r, now_s: 0.2 if r == 1 and now_s > 50 else 0.1, until_s=260)
    assert named(said(hosts, until_s=260, lag_s=60)) == ["rank 1 on host n2"]


@pytest.mark.parametrize(
    ("work_s", "link_s"),
    [
        (lambda *_: 0.1, [0.0, 0.0, 0.3]),
        (lambda *_: 0.1, [4.0, 0.1, 4.0]),
        (lambda rank, now_s: 0.1 + 0.2 * (rank == now_s // 3 % 3), [0.01] * 3),
        (lambda rank, now_s: 9.0 if rank == 1 and 20 <= now_s < 20.11 else 0.1, [0.01] * 3),
        (lambda rank, _: 0.1 + 0.01 * rank, [0.01] * 3),
        (lambda rank, _: 0.2 if rank else 0.1, [0.01] * 3),
    ],
    ids=["a slow link", "very slow links", "in turns", "one pause", "a little", "a fast rank"],
)
def test_no_rank_is_named_in_a_look_alike(work_s, link_s):
    assert said(hosts_of(APART, work_s, link_s.__getitem__)) == []


@pytest.mark.parametrize("lag_s", [0, 7, 20])
def test_records_of_different_moments_name_nobody_when_all_ranks_change_pace(lag_s):
    hosts = hosts_of(APART, lambda _, now_s: 0.01 if now_s // 15 % 2 else 0.4, lambda _: 0.1)
    hosts[1].frozen = (22, 31)
    assert said(hosts, lag_s=lag_s) == []


@pytest.mark.parametrize(("seed", "step_s"), list(itertools.product(range(3), (0.05, 0.7))))
def test_noise_names_nobody(seed, step_s):
    noise = random.Random(seed)
    work_s = lambda *_: step_s * noise.uniform(0.5, 1.5)  # noqa: E731
    assert said(hosts_of([[0], [1]], work_s, lambda _: step_s * noise.random())) == []


def test_time_spent_on_messages_is_not_taken_for_work():
    def receives(rank, calls):
        return {"traffic": {0: Traffic(0, calls, calls)}} if rank == 2 else {}

    assert said(hosts_of(APART, lambda rank, _: 0.1 + 0.2 * (rank == 2), fields=receives)) == []


def test_nobody_is_named_while_a_host_with_a_slower_rank_is_unheard():
    hosts = hosts_of(APART, lambda rank, _: (0.01, 0.1, 0.2)[rank])
    hosts[2].frozen = (0, UNTIL_S)
    assert said(hosts) == []


def test_many_hosts_cost_few_reads(monkeypatch):
    kinds, read = [], MemoryMailbox.read
    monkeypatch.setattr(MemoryMailbox, "read", lambda *a: kinds.append(a[3]) or read(*a))
    hosts = hosts_of([[rank] for rank in range(48)], lambda r, _: 0.1 + 0.1 * (r == 17), until_s=30)
    assert named(said(hosts, until_s=30)) == ["rank 17 on host n18"]
    assert kinds.count(PaceOnly) <= 3 * 48
