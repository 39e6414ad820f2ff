"""What a few seconds of made-up stacks prove, and what they do not."""

import pytest

from ddp_watchdog.diagnosis.from_stacks import judge
from ddp_watchdog.model.host_evidence import Wait
from ddp_watchdog.model.network import NetworkState
from ddp_watchdog.report.build import build_report
from ddp_watchdog.report.page import render_html
from ddp_watchdog.report.text import render
from stack_views import ACTIVE, host, link


def outcome(*views):
    judgement = judge(views)
    if judgement.progress:
        return "progress"
    report = build_report(judgement.conclusion)
    assert report.summary in render(report) and render_html(report)
    return " ".join([report.cause.value, *map(str, report.culprits)])


@pytest.mark.parametrize(
    ("doings", "expected"),
    [
        ("allreduce idle allreduce", "stalled 1"),
        ("allreduce barrier idle", "stalled 2"),
        ("gpu gpu idle", "stalled 2"),
        ("recv idle", "stalled 1"),
        ("finalising idle", "stalled 1"),
        ("allreduce in_kernel", "stopped 1"),
        ("busy stopped", "stopped 1"),
        ("finalising allreduce allreduce", "exited 0"),
        ("bcast allreduce allreduce", "mismatch 0"),
        ("bcast allreduce", "mismatch 0 1"),
        ("send send send", "deadlock 0 1 2"),
        ("busy allreduce allreduce", "progress"),
        ("busy idle allreduce", "progress"),
        ("recv idle idle", "undecided"),
        ("recv barrier barrier", "undecided"),
        ("gpu barrier barrier", "undecided"),
        ("file_write_all barrier barrier", "undecided"),
        ("finalising bcast allreduce", "undecided"),
        ("allreduce allreduce", "undecided"),
        ("idle idle", "undecided"),
        ("stopped stopped", "undecided"),
    ],
)
def test_one_host(doings, expected):
    assert outcome(host(doings)) == expected


@pytest.mark.parametrize(
    ("doings", "size", "expected"),
    [
        ("allreduce idle", 4, "stalled 1"),
        ("allreduce allreduce", 4, "undecided"),
        ("recv idle", 4, "undecided"),
        ("bcast allreduce allreduce", 6, "undecided"),
        ("bcast allreduce allreduce allreduce", 5, "mismatch 0"),
    ],
)
def test_with_ranks_unseen(doings, size, expected):
    assert outcome(host(doings, size)) == expected


@pytest.mark.parametrize(
    ("other", "state", "expected"),
    [
        ("allreduce", {"unsent_bytes": 9000, "timeouts": 4}, "transport"),
        ("barrier", {"unsent_bytes": 9000, "timeouts": 4}, "transport"),
        ("allreduce", {"unsent_bytes": 9000}, "transport"),
        ("barrier", {"unsent_bytes": 9000}, "undecided"),
        ("allreduce", {}, "undecided"),
        ("allreduce", {"idle_s": 0.1}, "progress"),
        ("idle", {"idle_s": 2}, "progress"),
    ],
)
def test_two_hosts_over_tcp(other, state, expected):
    views = host("allreduce", 2, 0, link(1, 2, **state)), host(other, 2, 1, link(2, 1))
    assert outcome(*views) == expected


@pytest.mark.parametrize(
    ("other", "idle_s", "expected"),
    [
        ("allreduce", 4, "transport"),
        ("allreduce", 0, "progress"),
        ("idle", 4, "stalled 1"),
        ("idle", 0, "undecided"),
    ],
)
def test_two_hosts_over_rdma(other, idle_s, expected):
    network = NetworkState(connections=(), ports=(ACTIVE,), ports_idle_s=idle_s)
    assert outcome(host("allreduce", 2, 0, network), host(other, 2, 1, network)) == expected


def test_horovods_own_messages_are_no_progress():
    networks = link(1, 2, idle_s=0), link(2, 1, idle_s=0)
    views = [
        host(doing, 2, rank, networks[rank], always_talks=True)
        for rank, doing in enumerate(["allreduce", "idle"])
    ]
    assert outcome(*views) == "stalled 1"


def test_a_slow_download_is_progress_and_a_silent_server_is_not():
    wait = Wait("socket", "10.0.0.9:4000")
    assert outcome(host("barrier idle", network=link(1, 9, idle_s=1), wait=wait)) == "progress"
    assert outcome(host("barrier idle", network=link(1, 9), wait=wait)) == "stalled 1"


def test_a_rank_whose_stack_is_missing_is_neither_blamed_nor_taken_for_busy():
    assert outcome(host("allreduce idle idle", unread={1: "denied"})) == "undecided"
    assert outcome(host("busy idle", unread={0: "denied"})) == "undecided"
    assert outcome(host("busy idle", unread={0: "denied"}, spins_in_calls=False)) == "progress"


@pytest.mark.parametrize(
    ("doings", "size", "expected"),
    [
        ("allreduce idle", 2, True),
        ("allreduce in_kernel", 2, True),
        ("idle idle", 2, True),
        ("gpu gpu", 2, True),
        ("bcast allreduce allreduce allreduce", 5, True),
        ("bcast allreduce", 2, False),
        ("send send", 2, False),
        ("allreduce stopped", 2, False),
        ("finalising allreduce", 2, False),
        ("allreduce busy", 2, False),
    ],
)
def test_only_what_may_be_a_pause_is_watched_for_longer(doings, size, expected):
    assert judge([host(doings, size)]).may_be_a_pause == expected


@pytest.mark.parametrize(
    ("idle_s", "over_tcp", "over_rdma"), [(12, "progress", "undecided"), (30, *["stalled 1"] * 2)]
)
def test_data_that_passed_earlier_in_a_long_watch_counts(idle_s, over_tcp, over_rdma):
    def after_30_s(near, far):
        first = host("allreduce", 2, 0, near, silent_s=30)
        return outcome(first, host("idle", 2, 1, far, silent_s=30))

    assert after_30_s(link(1, 2, idle_s=idle_s), link(2, 1)) == over_tcp
    ports = NetworkState(connections=(), ports=(ACTIVE,), ports_idle_s=idle_s)
    assert after_30_s(ports, ports) == over_rdma
