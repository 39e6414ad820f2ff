"""Starts the programs of running_faults.py, and knows what each finding must say."""

import json

from launching import PROGRAMS, QUICK
from ports import store_options
from verdicts import marked_line

RUNNING_FAULTS = PROGRAMS / "running_faults.py"
ON_NCCL = {"TEST_BACKEND": "nccl", "NCCL_SOCKET_IFNAME": "lo"}

# The ranks, the reason, and the comment on the line.
SLOW = {
    "slow_input": ([1], "input", "reads"),
    "slow_workers": ([0, 1, 2], "input", "reads"),
    "slow_under_fsdp": ([1], "code", "slow_under_fsdp"),
    "slow_behind_a_subgroup": ([2], "code", "slow_behind_a_subgroup"),
    "slow_in_turns": ([0, 1, 2], "code", "slow_in_turns"),
    "collects_garbage": ([0], "gc", "collects_garbage"),
    "shares_its_core": ([1], "cpu", None),
    "slow_gpu": ([2], "gpu", None),
}


def torchrun(name):
    return ["--nproc-per-node=3", *store_options(), RUNNING_FAULTS, name]


def watch(start, name, env=None):
    quick = {} if name in ("slow_under_fsdp", "look_alikes") else QUICK
    env = quick | {"GLOO_SOCKET_IFNAME": "lo"} | (env or {})
    return start(["watch", "--", "torchrun", *torchrun(name)], ranks=0, env=env, program="ddp")


def findings_of(job):
    """Each must have been printed once."""
    path = job.run_dir / "findings.jsonl"
    findings = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    assert [job.output.count(f["summary"]) for f in findings] == [1] * len(findings), job.output
    return findings


def only_finding(job):
    """Let a job that runs until it is told end, once it has a finding."""
    job.wait_until(lambda: "ddp: warning" in job.output or job.process.poll() is not None)
    (job.folder / "go").touch()
    findings = findings_of(job.succeed())
    assert len(findings) == 1, job.output
    return findings[0]


def assert_slow(finding, name):
    ranks, why, mark = SLOW[name]
    assert (finding["kind"], finding["ranks"], finding["why"]) == ("slow", ranks, why), finding
    assert 0.1 <= finding["share"] <= 1
    if mark:
        assert finding["where"]["file"] == str(RUNNING_FAULTS), finding
        assert finding["where"]["line"] == marked_line(mark, RUNNING_FAULTS), finding


def assert_silent_errors(job):
    findings = {(f["kind"], tuple(f["ranks"])): f for f in findings_of(job.succeed())}
    everyone = (0, 1, 2)
    expected = [("nonfinite", (1,)), ("diverged", (2,)), ("diverged", (0,))]
    assert findings.keys() == {*expected, ("same_data", everyone), ("same_order", everyone)}
    nan, flipped, rate = (findings[key] for key in expected)
    assert (nan["step"], flipped["step"], rate["step"]) == (7, 15, 1)
    assert flipped["summary"].endswith("The one parameter that differs is 1.weight.")
    assert "rank 0 had 0.1; ranks 1 and 2 had 0.05" in rate["advice"][0]
    assert {f["where"]["line"] for f in findings.values()} == {
        marked_line("the update", RUNNING_FAULTS)
    }
