"""The options of the extra step, on clusters that need or refuse some of them."""

import pytest

from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.evidence import JobSnapshot, RankSnapshot
from ddp_watchdog.model.host_evidence import HostEvidence
from ddp_watchdog.model.host_view import HostView
from ddp_watchdog.sources.stacks import nodes
from ddp_watchdog.system.records import encode

VIEW = HostView(HostEvidence("n1", JobSnapshot(2, {0: RankSnapshot(0)})))


def first_views(monkeypatch, accepts):
    def run(command, deadline_s):
        if command[0] == "squeue":
            return f"815 RUNNING 1 {nodes.getpass.getuser()}", ""
        return (f"0: {nodes._MARK}{encode([VIEW])}", "") if accepts(command) else ("", "refused")

    monkeypatch.setattr(nodes, "_run", run)
    monkeypatch.setattr(nodes.shutil, "which", str)
    return next(nodes.watch_slurm_job("815", 30))


def test_a_slurm_whose_steps_share_only_cpus(monkeypatch):
    assert first_views(monkeypatch, {"--mem=0", "--gres=none"}.issubset) == [VIEW]


def test_a_site_that_refuses_a_size_of_memory(monkeypatch):
    assert first_views(monkeypatch, lambda command: "--mem=0" not in command) == [VIEW]


def test_a_step_that_never_starts_gives_slurms_reason(monkeypatch):
    with pytest.raises(UsageError, match="No node of job 815 answered: refused"):
        first_views(monkeypatch, lambda command: False)
