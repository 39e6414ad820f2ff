"""Whether the out-of-memory killer struck a job that died together with its watchdog."""

import json
import os
import shutil
from dataclasses import replace

import pytest

from ddp_watchdog.journal import folder
from ddp_watchdog.journal.writer import Journal
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import JobSnapshot, RankSnapshot
from ddp_watchdog.model.host_evidence import HostEvidence, HostFacts, JobEvidence
from ddp_watchdog.model.verdict import Cause, Verdict
from ddp_watchdog.monitor import post_mortem
from ddp_watchdog.report.build import build_report
from ddp_watchdog.report.storage import save_report
from ddp_watchdog.system import memory
from ddp_watchdog.system.processes import Process

RANKS_PID = 2**22 + 1  # no process can have it


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A folder with both counters and the journal of a dead rank, which saw 3 kills on the host."""
    (tmp_path / "cgroup").mkdir()
    (tmp_path / "cgroup" / "events").write_text("oom_kill 0")
    (tmp_path / "vmstat").write_text("oom_kill 3")
    monkeypatch.setattr(memory, "_HOSTS_COUNTERS", tmp_path / "vmstat")
    monkeypatch.setattr(memory, "_HOSTS_PIDS", Process.of(os.getpid()).namespace("pid"))
    monkeypatch.setattr(folder, "BASES", (tmp_path,))
    counter = replace(
        memory.KillCounter.of_this_process(), path=f"{tmp_path}/cgroup/events", before=0
    )
    files = folder.JournalFolder.for_job("dead").files(RANKS_PID)
    run_dir = str(tmp_path / "run")
    files.save_identity(folder.Identity(0, 2, "n1", RANKS_PID, 1, run_dir, 9, memory_kills=counter))
    Journal(files, 2)
    return tmp_path


@pytest.mark.parametrize(
    ("in_cgroup", "on_host", "logged", "struck"),
    [
        pytest.param(0, 3, None, False, id="no kill"),
        pytest.param(None, 3, None, False, id="no kill, and the cgroup is gone"),
        pytest.param(1, 3, None, True, id="in its cgroup"),
        pytest.param(None, 4, None, True, id="on the host, and the cgroup is gone"),
        pytest.param(None, 4, [RANKS_PID], True, id="the log names it"),
        pytest.param(None, 4, [77], False, id="the log names another"),
        pytest.param(None, 5, [77], True, id="the log has lost a kill"),
    ],
)
def test_the_saved_evidence_tells(host, monkeypatch, in_cgroup, on_host, logged, struck):
    monkeypatch.setattr(memory, "_victims_since", lambda process: logged)
    (host / "vmstat").write_text(f"oom_kill {on_host}")
    (host / "cgroup" / "events").write_text(f"oom_kill {in_cgroup}")
    if in_cgroup is None:
        shutil.rmtree(host / "cgroup")
    post_mortem.collect_journals(host / "run")
    (saved,) = (host / "run" / "testimonies").iterdir()
    assert json.loads(saved.read_text())["testimony"]["out_of_memory"] == struck


@pytest.mark.parametrize("struck", [True, False])
def test_a_host_that_was_called_unreachable_may_turn_out_to_have_run_out_of_memory(
    tmp_path, struck
):
    ended = RankSnapshot(0, "n1", alive=False, cancelled_by="SIGTERM")
    lost = RankSnapshot(1, "n2", alive=False)
    first, second = (
        HostEvidence(rank.host, JobSnapshot(2, {rank.rank: rank}), facts=HostFacts(rank.host))
        for rank in (ended, lost)
    )
    evidence = JobEvidence([first], mute=[second])
    verdict = Verdict(Cause.UNREACHABLE, (1,))
    save_report(build_report(Conclusion(evidence.job, verdict, evidence=evidence)), tmp_path, False)
    post_mortem.save_evidence(replace(second, out_of_memory=struck), tmp_path, shared=False)
    report = post_mortem.update_report([tmp_path])
    assert bool(report and "more memory" in report.advice[0]) == struck
    assert post_mortem.update_report([tmp_path]) is None
