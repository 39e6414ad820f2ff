"""Calls that ranks disagree on, traced back to the first one, and the look-alikes of each."""

import pytest

from call_scripts import job_from
from ddp_watchdog.diagnosis.causes import find_proved_fault
from ddp_watchdog.diagnosis.hangs import explain_silence
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import WHILE_EXITING, Call, Counts, Failure, JobSnapshot
from ddp_watchdog.report.explain.causes import explain
from simulation import job_of, late, outcome

ROUND = "barrier@1 allreduce@2 "
BRANCH_A, BRANCH_B = "barrier@5 barrier@1 ", "barrier@6 barrier@1 "


def verdict_and_words(job):
    verdict = find_proved_fault(job) or explain_silence(job)
    words = explain(Conclusion(job, verdict))
    return outcome(verdict), " ".join([words.summary, *words.evidence, *words.advice])


@pytest.mark.parametrize(
    ("scripts", "culprits", "words"),
    [
        pytest.param(
            [ROUND + "barrier@9 barrier@1...", ROUND + "barrier@1 allreduce@2..."],
            [0],
            "only rank 0 called barrier at job.py:9",
            id="of two ranks, the one that made it",
        ),
        pytest.param(
            ["gather@1 gather@2 bcast@3..."] * 2 + ["gather@9 gather@1 gather@2..."],
            [2],
            "only rank 2 called gather at job.py:9",
            id="some calls later",
        ),
        pytest.param(
            [BRANCH_A + "barrier@9 " + BRANCH_A.strip() + "...", BRANCH_B * 2 + "end"],
            [0],
            "only rank 0 called barrier at job.py:9",
            id="until a rank exits, past a call with two lines",
        ),
        pytest.param(
            ["barrier@1 barrier@9 barrier@1 barrier@9...", "barrier@1 " * 3 + "end"],
            [0],
            "only rank 0 called barrier at job.py:9",
            id="in every round",
        ),
        pytest.param(
            [
                "gather@1 gather@2 bcast@3 gather@1 gather@2...",
                "gather@1 gather@2 bcast@3 gather@2 bcast@3...",
            ],
            [1],
            "rank 1 never made the gather that rank 0 made at job.py:1",
            id="of two ranks, the one that left out a usual call",
        ),
        pytest.param(
            ["allreduce@0 allreduce@1 allreduce@2...", "allreduce@0 allreduce@2 bcast@3..."],
            [0, 1],
            "only rank 0 called allreduce at job.py:1",
            id="of two ranks, both if earlier calls have no lines",
        ),
        pytest.param(
            ["barrier@9 barrier@1...", *["barrier@1 allreduce@2/model..."] * 2],
            [0],
            "only rank 0 called barrier at job.py:9",
            id="when the others wait on another communicator",
        ),
        pytest.param(
            ["bcast@9 bcast@1 end", *["bcast@1 end"] * 2],
            [0],
            "only rank 0 called bcast at job.py:9",
            id="when all finish",
        ),
    ],
)
def test_the_call_at_which_ranks_parted_is_named(scripts, culprits, words):
    found, text = verdict_and_words(job_from(*scripts))
    assert found == ("mismatch", culprits)
    assert words in text
    assert "fewer batches" not in text


@pytest.mark.parametrize(
    ("scripts", "expected"),
    [
        (["barrier@5 bcast@3...", "barrier@6 allreduce@2..."], ("mismatch", [0, 1])),
        (["barrier@5 barrier@5 barrier@5...", "barrier@6 barrier@6 end"], ("exited", [1])),
        ([ROUND + "barrier@9 allreduce@2 barrier@1...", ROUND * 2 + "end"], ("exited", [1])),
        ([BRANCH_A * 2 + "end", BRANCH_B * 2 + "end"], None),
        (["barrier@9 barrier@1...", "barrier@1"], None),  # the other rank may yet come
    ],
)
def test_lines_that_differ_with_no_shift_show_no_parting(scripts, expected):
    verdict = find_proved_fault(job_from(*scripts))
    assert outcome(verdict) == expected
    assert not (verdict and verdict.parting)


@pytest.mark.parametrize(
    ("scripts", "culprits"),
    [
        (["end", "reduce@4 end", "reduce@4 end"], [0]),
        (["bcast@4 end", "end", "end"], [0]),
        (["bcast@4 end", "end"], [0, 1]),
    ],
)
def test_a_last_collective_that_mpi_let_through_is_a_mismatch(scripts, culprits):
    found, text = verdict_and_words(job_from(*(ROUND + script for script in scripts)))
    assert found == ("mismatch", culprits)
    assert "job.py:4" in text


@pytest.mark.parametrize(
    ("maker", "other", "fields"),
    [
        pytest.param("bcast@4 end", "", {}, id="it may yet come"),
        pytest.param("bcast@4", "end", {}, id="work is going on"),
        pytest.param("barrier@4 end", "end", {}, id="it took part unrecorded"),
        pytest.param("reduce@4 end", "end", {}, id="the root got its part"),
        pytest.param("bcast@4/sub end", "end", {"counts": {}}, id="forgotten communicator"),
        pytest.param("bcast@4 end", "end", {"counts": {"world": Counts(0, 0, 0)}}, id="raised"),
        pytest.param(
            "bcast@4 end", "end", {"counts": {"world": Counts(0, 0, WHILE_EXITING)}}, id="handler"
        ),
        pytest.param("bcast@4 end", "end", {"noted": Failure("exit", "code 1")}, id="error code"),
    ],
)
def test_counts_that_differ_prove_nothing_unless_they_are_final_and_whole(maker, other, fields):
    verdict = find_proved_fault(job_from(maker, other, last_rank=fields))
    assert not verdict or verdict.cause != "mismatch"


def test_a_call_of_a_side_thread_or_beside_unseen_ranks_is_no_proof():
    assert find_proved_fault(job_from("bcast@4/side end", "end")) is None
    alone = job_from("bcast@4 end", "end").ranks[0]
    assert find_proved_fault(JobSnapshot(2, {0: alone})) is None


@pytest.mark.parametrize(
    ("scripts", "expected", "words"),
    [
        (
            ["send@3>1:27 send@4>1:1 end", "recv@5<0:1 recv@6<0:72..."],
            ("mismatch", [0, 1]),
            "from rank 0 with tag 72, but rank 0 sent one with tag 27 at job.py:3",
        ),
        (
            ["send@3>1:0/sub end", "recv@6<0:0..."],
            ("mismatch", [0, 1]),
            "sent one on communicator sub at job.py:3",
        ),
        (
            ["send@3>2:0 end", "recv@6<0:0...", "end"],
            ("mismatch", [0, 1]),
            "sent one to rank 2 at job.py:3",
        ),
        (
            ["send@3>1:27 barrier@4...", "recv@6<0:72..."],
            ("deadlock", [0, 1]),
            "sent one with tag 27 at job.py:3",
        ),
        (["end", "recv@6<0:0...", "send@3>1:0 end"], ("exited", [0]), "but rank 2 sent one at"),
        (["send@3>1:0 end", "recv@6<0:0 recv@6<0:0..."], ("exited", [0]), "Give the recv at"),
        (["send@3>2:0...", "recv@6<0:0...", "end"], ("exited", [2]), "a receive on rank 2"),
        (
            ["recv@5:0 recv@6<2:0...", "send@3>0:0 barrier@4...", "send@3>0:0 barrier@4..."],
            ("deadlock", [0, 2]),
            "receive from any rank may have taken",
        ),
        (["recv@6<1:0...", "recv@6<0:0..."], ("deadlock", [0, 1]), "receives before it sends"),
    ],
)
def test_what_was_sent_in_place_of_a_message_is_named(scripts, expected, words):
    found, text = verdict_and_words(job_from(*scripts))
    assert found == expected
    assert words in text


def test_only_a_message_that_can_never_come_ends_a_job_before_the_timeout():
    assert explain_silence(job_from("send@3>1:27 end", "recv@6<0:72...")).unbreakable
    for scripts in (["send@3>1:27", "recv@6<0:72..."], ["send@3>1:72 end", "recv@6<0:72..."]):
        assert find_proved_fault(job_from(*scripts)) is None
        assert not explain_silence(job_from(*scripts)).unbreakable


@pytest.mark.parametrize(
    ("steps", "culprits"),
    [
        (([3, 4, 5], [3, 4, 6]), [1]),
        (([4, 5, 5], [4, 5, 6]), [0, 1]),
        (([1, 2, 5], [1, 2, 6]), [0, 1]),
    ],
    ids=["skipped", "made twice", "not made at every step"],
)
def test_of_two_ranks_at_different_steps_one_that_skipped_its_call_is_blamed(steps, culprits):
    def rank(number):
        calls = [Call("allreduce", seq, step=step) for seq, step in enumerate(steps[number], 1)]
        failure = Failure("mismatch", "", blames=(0, 1), call=Call("allreduce", 3, step=5))
        return late(number, recent=tuple(calls), failure=failure)

    assert outcome(find_proved_fault(job_of(rank(0), rank(1)))) == ("mismatch", culprits)


HOLDS = "win_lock@3>0:exclusive/win "


@pytest.mark.parametrize(
    "waiter",
    [
        "win_lock@7>0:shared/win...",
        "win_lock_all@7:shared/win...",
        "win_lock@6>0:exclusive/win win_flush@7...",
        "win_lock@6>0:exclusive/win win_put@6 win_unlock@7>0/win...",
    ],
)
def test_a_lock_that_is_held_across_a_barrier_is_a_deadlock(waiter):
    found, text = verdict_and_words(job_from(HOLDS + "barrier@4...", waiter, "barrier@4..."))
    assert found == ("deadlock", [0, 1])
    assert "exclusive lock on rank 0's window that it took at job.py:3" in text
    assert "rank 1 waits for it at job.py:7" in text


@pytest.mark.parametrize(
    ("holder", "waiter", "expected"),
    [
        (HOLDS + "win_unlock@4>0/win barrier@5...", "win_lock@7>0:shared/win...", "undecided"),
        (HOLDS + "barrier@5...", "win_lock@7>1:exclusive/win...", "undecided"),
        ("win_lock@3>0:shared/win barrier@5...", "win_lock@7>0:shared/win...", "undecided"),
        (HOLDS + "win_flush@4...", HOLDS + "win_flush@4...", "undecided"),
        (HOLDS, "win_lock@7>0:shared/win...", "stalled"),
        (
            HOLDS + "win_lock@4>1:shared/win...",
            "win_lock@3>1:exclusive/win win_lock@4>0:shared/win...",
            "deadlock",
        ),
    ],
)
def test_only_a_lock_that_stands_in_the_way_closes_a_cycle(holder, waiter, expected):
    assert explain_silence(job_from(holder, waiter)).cause == expected
