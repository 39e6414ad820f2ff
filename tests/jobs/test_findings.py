"""Jobs that finish, but are slow or silently wrong, and healthy ones like them."""

import json

import pytest

from attaching import UNWATCHED, attach
from compiling import build
from launching import PROGRAMS, QUICK, ddp_command
from running_jobs import (
    SLOW,
    assert_silent_errors,
    assert_slow,
    findings_of,
    only_finding,
    torchrun,
    watch,
)
from tiers import repeats_but
from verdicts import running_ranks

pytestmark = pytest.mark.slow

ON_THE_CPU = [name for name in SLOW if name not in ("slow_gpu", "slow_input")]


@pytest.mark.alone
def test_a_slow_rank_is_named_and_shown_live_and_afterwards(start, tmp_path):
    job = watch(start, "slow_input")
    job.wait_until(lambda: "ddp: warning" in job.output and (job.run_dir / "times").exists())
    live = ddp_command("status", job.run_dir).stdout
    assert_slow(finding := only_finding(job), "slow_input")
    assert finding["summary"] in live and "waiting for ranks" in live
    shown = ddp_command("report", job.run_dir, "--html", page := tmp_path / "page.html")
    assert finding["summary"] in shown.stdout
    assert finding["summary"] in page.read_text() and page.read_text().count("<svg") == 3


@pytest.mark.alone
@pytest.mark.repeat
@pytest.mark.parametrize("name", ON_THE_CPU)
def test_the_root_of_the_waiting_gets_its_reason_and_line(start, name):
    assert_slow(finding := only_finding(watch(start, name)), name)
    assert ("where sh (pid" in finding["summary"]) == (name == "shares_its_core")


@pytest.mark.alone
@pytest.mark.parametrize("name", repeats_but(["slow_input", "slow_workers"]))
def test_attach_samples_a_job_that_was_started_without_us(start, tmp_path, name):
    job = start(torchrun(name), ranks=0, env=QUICK, program="torchrun")
    running_ranks(job)
    result = attach(tmp_path, job.process.pid, "--sample", 5, "--json")
    assert result.returncode == 0, result.stderr
    (finding,) = json.loads(result.stdout)
    assert_slow(finding, name)
    (tmp_path / "go").touch()
    job.succeed()


@pytest.mark.alone
@pytest.mark.repeat
def test_a_compiled_rank_gets_the_call_that_it_is_late_for(start, tmp_path):
    program = build(tmp_path, "-g", source=PROGRAMS / "slow_rank.c")
    finding = only_finding(start(["watch", "--", "mpirun", "-n", 3, program], 0, program="ddp"))
    assert (finding["ranks"], finding["why"], finding["where"]["line"]) == ([1], "code", 15)
    assert "before its call at slow_rank.c:15" in finding["summary"]


@pytest.mark.alone
@pytest.mark.repeat
def test_attach_gives_a_compiled_rank_its_own_line(start, tmp_path):
    program = build(tmp_path, "-g", source=PROGRAMS / "slow_rank.c")
    job = start([], ranks=3, program=program)
    job.wait_until(lambda: sum(p.name() == "slow_rank" for p in job.processes()) == 3)
    result = attach(tmp_path, job.process.pid, "--sample", 15, "--json")
    (finding,) = json.loads(result.stdout)
    assert (finding["ranks"], finding["where"]["line"]) == ([1], 14)


@pytest.mark.repeat
@pytest.mark.parametrize(("case", "ranks"), [("uneven_work", [[0]]), ("stall", [])])
def test_attach_tells_a_slow_rank_from_a_stall_although_no_stack_changes(
    start, tmp_path, case, ranks
):
    job = start([UNWATCHED, "mpi", case], ranks=3)
    running_ranks(job)
    result = attach(tmp_path, job.process.pid, "--sample", 8, "--json")
    assert [finding["ranks"] for finding in json.loads(result.stdout)] == ranks
    assert ("stood still" in result.stderr) == (case == "stall")


@pytest.mark.alone
@pytest.mark.repeat
@pytest.mark.parametrize("interface", ["wrapper", "backend"])
def test_our_own_interfaces_get_the_same_findings(start, tmp_path, interface):
    job = start([PROGRAMS / "library_findings.py", interface], ranks=3, env=QUICK)
    job.wait_until(lambda: " is slow" in job.output or job.process.poll() is not None)
    (tmp_path / "go").touch()
    nan, slow = findings_of(job.succeed())
    assert (nan["kind"], nan["ranks"], nan["step"]) == ("nonfinite", [2], 4)
    assert (slow["ranks"], slow["why"], slow["where"]["function"]) == ([1], "input", "__getitem__")


@pytest.mark.versions
def test_silent_errors_get_their_ranks_step_and_parameter(start):
    assert_silent_errors(watch(start, "silent_errors"))


@pytest.mark.repeat
@pytest.mark.parametrize(
    ("name", "ranks", "cure"),
    [("bypasses_the_wrapper", [0, 1, 2], "Call the wrapper"), ("clips_on_one_rank", [1], "clip")],
)
def test_other_ways_to_drift_apart(start, name, ranks, cure):
    (finding,) = findings_of(watch(start, name).succeed())
    assert (finding["kind"], finding["ranks"], finding["step"]) == ("diverged", ranks, 1)
    assert cure in finding["advice"][0]


@pytest.mark.repeat
def test_the_checks_can_be_turned_off(start):
    assert findings_of(watch(start, "silent_errors", {"DDP_CHECK_REPLICAS": "0"}).succeed()) == []


@pytest.mark.alone
@pytest.mark.repeat
def test_a_leak_is_named_before_it_reaches_its_limit(start):
    finding = only_finding(watch(start, "leaks"))
    assert (finding["kind"], finding["ranks"]) == ("memory", [2])
    assert "address space" in finding["summary"]


@pytest.mark.alone
@pytest.mark.parametrize(
    "name", repeats_but(["look_alikes", "healthy_jitter_and_a_checkpoint"], "look_alikes")
)
def test_a_healthy_job_gets_no_finding(start, name):
    assert findings_of(watch(start, name).succeed()) == []
