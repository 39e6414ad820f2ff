"""`ddp run` and `ddp watch` on hosts that share no folder."""

import json

import pytest

from launching import QUICK
from sample_data import NOISY, assert_same, steps_so_far
from tiers import repeats_but
from verdicts import FAULTS, assert_verdict, lines_of, marked_line

pytestmark = pytest.mark.hosts

TRAIN = ["python", "-m", "ddp.train", *NOISY]


@pytest.mark.alone
@pytest.mark.core
@pytest.mark.repeat
def test_a_job_recovers_and_resumes_with_no_shared_folder(lab, tmp_path):
    def run(hosts, *options):
        command = ["run", "-n", 2, "-H", hosts, "--max-restarts", 1, "--", *TRAIN, *options]
        return lab.ddp(tmp_path, command, QUICK).succeed()

    disks = lab.unshare(tmp_path / "run")
    job = run("h2,h3", "--steps", 12, "--inject", "stall:rank=1,step=10", "--hang-timeout", 3)
    report = json.loads((job.run_dir / "attempts/1/report.json").read_text())
    assert (report["cause"], report["culprits"]) == ("stalled", [1])
    assert job.output.count(f"ddp: {report['summary']}") == 1
    assert "after step 9" in job.output
    assert job.warnings == []
    assert steps_so_far(job.run_dir) == 12

    assert not (disks["h1"] / "checkpoints").exists()
    assert "after step 12" in run("h1,h3", "--steps", 16, "--resume").output
    run("h1,h3", "--steps", 16, "--run-dir", "calm")
    assert_same(job.run_dir, tmp_path / "calm")
    assert lab.journal_folders() == []


@pytest.mark.parametrize(
    ("fault", "cause"), repeats_but([("blocked", "stalled"), ("killed", "crashed")], "killed")
)
def test_ddp_watch_gives_one_verdict_with_no_shared_folder(lab, tmp_path, fault, cause):
    lab.unshare(tmp_path / "run")
    mpirun = ["mpirun", "-n", 3, "-H", "h1,h2,h3", "--bind-to", "none"]
    command = ["watch", "--hang-timeout", 2, "--", *mpirun, "python", FAULTS, "rank-2", fault]
    report = assert_verdict(lab.ddp(tmp_path, command), cause, [2])
    if fault == "blocked":
        assert marked_line(fault) in lines_of(report["ranks"][2])
    assert lab.journal_folders() == []
