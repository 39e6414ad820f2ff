"""Break real jobs, and check what their owner is told."""

import pytest

from launching import QUICK, ddp_command
from verdicts import (
    FAULTS,
    NEVER,
    SHORT,
    assert_verdict,
    lines_of,
    marked_line,
)

OTHER_PYTHONS = [pytest.mark.pythons, pytest.mark.versions]


@pytest.mark.parametrize(
    ("fault", "cause", "env"),
    [
        pytest.param("blocked", "stalled", SHORT, marks=[pytest.mark.core, *OTHER_PYTHONS]),
        ("gil_held", "stalled", SHORT),
        ("blocked_worker", "stalled", SHORT),
        pytest.param("stopped", "stopped", SHORT, marks=pytest.mark.core),
        pytest.param("raises", "crashed", NEVER, marks=pytest.mark.core),
        ("raises_with_own_hook", "crashed", NEVER),
        pytest.param("segfault", "crashed", NEVER, marks=OTHER_PYTHONS),
    ],
)
def test_the_rank_the_line_and_the_cause_are_named(start, fault, cause, env):
    report = assert_verdict(start([FAULTS, "rank-1", fault], ranks=3, env=env), cause, [1])
    assert marked_line(fault) in lines_of(report["ranks"][1])
    assert f"faults.py:{marked_line(fault)} in {fault}" in report["summary"]
    if fault != "segfault":  # the launcher may end the others before they reach the call
        assert report["waiting"] == [0, 2]
        assert report["collective"]["label"] == "round 3"
    kinds = {"blocked": "futex", "gil_held": "sleep", "blocked_worker": "child"}
    assert (report["ranks"][1]["waits_on"] or {}).get("kind") == kinds.get(fault)
    if fault == "blocked_worker":
        assert report["ranks"][1]["children"][0]["waits_on"]["kind"] == "futex"
        assert marked_line("blocked") in lines_of(report["ranks"][1]["children"][0])
        assert f"is blocked at faults.py:{marked_line('blocked')}" in report["advice"][0]


@pytest.mark.core
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("killed", "crashed"), ("killed_beside_its_worker", "crashed"), ("exits", "exited")],
)
def test_a_rank_that_leaves_is_blamed_not_those_killed_after_it(start, fault, cause):
    assert_verdict(start([FAULTS, "rank-1", fault], ranks=3, env=NEVER), cause, [1])


@pytest.mark.repeat
@pytest.mark.slow
def test_a_stall_is_named_once_the_argument_check_is_compiled(start):
    job = start([FAULTS, "stall_beside_a_compiled_allreduce"], ranks=3, env=SHORT)
    report = assert_verdict(job, "stalled", [1])
    assert (report["waiting"], report["collective"]["label"]) == ([0, 2], "loss")


def test_waits_are_followed_to_their_root(start):
    job = start([FAULTS, "blame_crosses_communicators"], ranks=3, env=SHORT)
    assert_verdict(job, "stalled", [2])


@pytest.mark.pythons
def test_a_healthy_job_ends_in_silence(start):
    assert start([FAULTS, "rank-9", "blocked"], ranks=2).succeed().output == ""


@pytest.mark.parametrize(
    ("program", "cause", "culprit", "words"),
    [
        (["lone_call"], "mismatch", 0, f"at faults.py:{marked_line('lone_call')} "),
        (["stray_barrier"], "mismatch", 0, f"at faults.py:{marked_line('stray_barrier')} "),
        (["raises_before_a_last_barrier"], "crashed", 1, "ValueError: unreadable sample"),
        pytest.param(["exits_with_an_error"], "exited", 1, "with code 3", marks=OTHER_PYTHONS),
    ],
)
def test_what_is_proved_is_named_with_no_timeout(start, program, cause, culprit, words):
    job = start([FAULTS, *program], ranks=3, env=NEVER)
    assert words in assert_verdict(job, cause, [culprit])["summary"]


@pytest.mark.slow
def test_an_error_that_ended_a_thread_is_the_cause(start):
    job = start([FAULTS, "rank-1", "thread_raises"], ranks=2, env=SHORT)
    assert "ValueError: unreadable sample" in assert_verdict(job, "crashed", [1])["summary"]


@pytest.mark.repeat
@pytest.mark.slow
def test_to_have_imported_a_notebooks_kernel_spares_no_job(start):
    assert_verdict(start([FAULTS, "looks_like_a_notebook"], ranks=2, env=SHORT), "stalled", [1])


@pytest.mark.repeat
@pytest.mark.heavy
def test_spawned_workers_may_run_init_again(start):
    start([FAULTS, "spawned_workers"], ranks=2, env=QUICK).succeed()


@pytest.mark.repeat
@pytest.mark.alone
@pytest.mark.slow
def test_rank_zero_may_edit_its_model_after_training_and_finalise_alone(start):
    job = start([FAULTS, "rank_zero_edits_after_training"], ranks=2, env=QUICK).succeed()
    assert job.warnings == []


@pytest.mark.repeat
@pytest.mark.slow
def test_a_stall_inside_backward_is_named(start):
    job = start([FAULTS, "stall_inside_backward"], ranks=2, env={"DDP_HANG_TIMEOUT": "3"})
    assert assert_verdict(job, "stalled", [1])["collective"]["label"].startswith("bucket")


def test_a_mismatch_names_the_minority_at_once(start):
    report = assert_verdict(
        start([FAULTS, "mismatch"], ranks=3, env=NEVER | QUICK), "mismatch", [0]
    )
    assert (report["collective"]["op"], report["collective"]["label"]) == ("allreduce", "loss")
    assert marked_line("mismatch") in lines_of(report["ranks"][0])


@pytest.mark.slow
def test_replicas_that_part_in_the_last_update_are_reported(start):
    job = start([FAULTS, "last_update_differs"], ranks=3, env=NEVER | QUICK)
    assert "bias differs" in assert_verdict(job, "diverged", [2])["summary"]


@pytest.mark.parametrize("ranks", [0, 3])
def test_an_error_on_every_rank_is_printed_once(start, ranks):
    job = start([FAULTS, "everyone_raises"], ranks=ranks, env=NEVER)
    assert_verdict(job, "crashed", list(range(ranks or 1)))
    assert job.output.count("Traceback") == 1


@pytest.mark.parametrize(("share", "others_may_read"), [("0", False), ("1", True)])
def test_a_report_keeps_secrets_and_keeps_text_as_text(start, tmp_path, share, others_may_read):
    env = {"API_TOKEN": "hunter2", "DDP_SHARE_EVIDENCE": share}
    with_umask = ["sh", "-c", 'umask 022 && exec "$@"', "sh"]
    job = start([FAULTS, "rank-1", "raises_near_secrets"], ranks=2, env=env, prefix=with_umask)
    assert_verdict(job, "crashed", [1])
    assert ddp_command("report", job.run_dir, "--html", tmp_path / "page.html").returncode == 0
    page, stored = (tmp_path / "page.html").read_text(), job.run_dir / "report.json"

    assert "hunter2" not in job.output + page + stored.read_text()
    assert "\x1b" not in job.output
    assert "&lt;script&gt;alert(7)" in page
    assert bool(stored.stat().st_mode & 0o044) == others_may_read
