"""Jobs on three hosts: ranks 0 and 1 on h1, rank 2 on h2, rank 3 on h3."""

import json
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from cases import case_names
from ddp_watchdog.peers.status import published
from lab import PLACES
from launching import PROGRAMS, QUICK, QUICK_START, ddp_command
from running_jobs import only_finding
from tolerances import SGD_ROUNDING
from verdicts import FAULTS, NEVER, assert_verdict, lines_of, marked_line, running_ranks

pytestmark = pytest.mark.hosts

TIMEOUT_S = 3
SHORT = {"DDP_HANG_TIMEOUT": str(TIMEOUT_S)}
TRAIN = ["-m", "ddp.train", "--steps", 25, "--optimizer", "sgd"]
WATCH = ["-m", "ddp.watch", PROGRAMS / "plain_mpi.py"]


def verdict(lab, job, cause, culprits):
    report = assert_verdict(job, cause, culprits)
    assert lab.journal_folders() == []
    return report


@pytest.mark.alone
def test_training_equals_one_process_despite_a_decoy_and_with_no_flags(lab, start, tmp_path):
    start(TRAIN, ranks=0, env=QUICK).succeed()
    job = lab.mpirun(tmp_path, TRAIN, QUICK | {"DDP_RUN_DIR": None}).succeed()
    (run_dir,) = (tmp_path / "runs").iterdir()
    weights = [load_file(folder / "model.safetensors") for folder in (run_dir, tmp_path / "run")]
    torch.testing.assert_close(*weights, rtol=0, atol=SGD_ROUNDING)
    assert "TCP on eth1 (10.71.1.0/24), confirmed by its counters; shared window" in job.output
    assert job.warnings == []
    assert lab.journal_folders() == []
    # Every host holds the optimizer's whole state, and the checkpoint holds it once.
    momenta = map(saved_momentum, (run_dir, tmp_path / "run"))
    torch.testing.assert_close(*momenta, rtol=0, atol=SGD_ROUNDING)


@pytest.mark.repeat
def test_gloo_takes_the_network_that_mpi_proved(lab, tmp_path):
    before = {name: lab.sent_bytes("h2", name) for name in ("eth1", "eth2")}
    job = lab.mpirun(tmp_path, [*TRAIN, "--data-path", "gloo"], QUICK, "h1:1,h2:1").succeed()
    sent = {name: lab.sent_bytes("h2", name) - count for name, count in before.items()}
    assert "data path Gloo" in job.output
    assert sent["eth1"] > 25 * 300_000 > 10 * sent["eth2"]


def saved_momentum(run_dir):
    parts = [load_file(path) for path in sorted(run_dir.glob("checkpoints/step-*/rank-*"))]
    names = sorted({name for part in parts for name in part if "momentum_buffer" in name})
    return torch.cat([part[name] for name in names for part in parts if name in part])


@pytest.mark.parametrize(
    ("program", "only", "hosts"),
    [
        ("comm_cases", "allreduce", PLACES),
        ("comm_cases", "allreduce", "h1:1,h2:3"),  # two hosts swap their blocks
        pytest.param("horovod_cases", "", PLACES, marks=pytest.mark.repeat),
    ],
)
def test_collectives_are_exact_round_a_ring_of_hosts(lab, tmp_path, program, only, hosts):
    script = f"import ddp, runpy; ddp.init(); runpy.run_module({program!r}, run_name='__main__')"
    env = {"PYTHONPATH": f"{PROGRAMS}:{QUICK_START}", "ONLY_CASE": only or None}
    job = lab.mpirun(tmp_path, ["-c", script], env, hosts).succeed(300)
    expected = {case: "passed" for case in case_names(program) if only in case}
    outcomes = [json.loads(path.read_text()) for path in job.folder.glob("outcomes-*.json")]
    assert outcomes == [expected] * 4


@pytest.mark.parametrize(
    ("program", "hosts"),
    [
        pytest.param("gradient_cases", "h1:1,h2:2", marks=pytest.mark.repeat),
        pytest.param("sharded_cases", "h1:2,h2:3", marks=pytest.mark.repeat),
    ],
)
def test_the_library_is_exact_on_unequal_hosts(lab, tmp_path, program, hosts):
    # Naming a class starts MPI before ddp.init does, and must still pass over the decoy.
    script = (
        f"from ddp import Batch; import runpy; runpy.run_module({program!r}, run_name='__main__')"
    )
    search_path = f"{PROGRAMS}:{QUICK_START}" if program == "sharded_cases" else str(PROGRAMS)
    env = {"PYTHONPATH": search_path, "ONLY_VARIANT": "-window"}
    job = lab.mpirun(tmp_path, ["-c", script], env, hosts).succeed(300)
    expected = {f"{case}-window": "passed" for case in case_names(program)}
    outcomes = [json.loads(path.read_text()) for path in job.folder.glob("outcomes-*.json")]
    assert outcomes == [expected] * sum(int(place[3:]) for place in hosts.split(","))


def test_each_gradient_byte_leaves_a_host_once(lab, tmp_path):
    job = lab.mpirun(tmp_path, [PROGRAMS / "wire_bytes.py"], QUICK, hosts="h1:2,h2:2").succeed()
    plain, compressed, low_rank, trainers = map(float, job.output.split()[-4:])
    assert 1 <= plain < 1.1
    assert 0.5 <= compressed < 0.55
    assert 0 < low_rank < 0.02
    assert 1 <= trainers < 1.1  # its sharded optimizer sends no weights


@pytest.mark.repeat
def test_a_compressed_run_says_so_and_resumes_bit_for_bit_or_on_other_ranks(lab, tmp_path):
    command = [*TRAIN, "--compress", "powersgd", "--compress-rank", 2, "--checkpoint-every", 20]
    job = lab.mpirun(tmp_path, command, QUICK, "h1:2,h2:1").succeed()
    assert "powersgd of rank 2, inexact" in job.output
    weights = job.run_dir / "model.safetensors"
    undisturbed = load_file(weights)
    # Another rank count drops what compression had left out, which moves a weight by 0.0013. The
    # five steps after the checkpoint move one by 0.026, so a fifth of that tells the two apart.
    for hosts, tolerance in (("h1:2,h2:1", 0), ("h1:1,h2:1", 0.005)):
        shutil.rmtree(max(job.run_dir.glob("checkpoints/step-*")))
        weights.unlink()
        output = lab.mpirun(tmp_path, [*command, "--resume"], QUICK, hosts).succeed().output
        assert "after step 20" in output
        torch.testing.assert_close(load_file(weights), undisturbed, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("rank", "fault", "cause", "env"),
    [
        pytest.param(2, "blocked", "stalled", SHORT, marks=pytest.mark.core),
        pytest.param(2, "raises", "crashed", NEVER, marks=pytest.mark.repeat),
        pytest.param(3, "segfault", "crashed", NEVER, marks=pytest.mark.repeat),
        (3, "exits", "exited", NEVER),
    ],
)
def test_a_fault_on_another_host_is_named(lab, tmp_path, rank, fault, cause, env):
    job = lab.mpirun(tmp_path, [FAULTS, f"rank-{rank}", fault], env)
    report = verdict(lab, job, cause, [rank])
    assert f"host h{rank}" in report["summary"]
    assert [seen["host"] for seen in report["ranks"]] == ["h1", "h1", "h2", "h3"]
    if fault != "exits":
        assert marked_line(fault) in lines_of(report["ranks"][rank])
    if fault != "segfault":
        assert report["waiting"] == [other for other in range(4) if other != rank]


@pytest.mark.parametrize(
    "rank", [pytest.param(1, marks=pytest.mark.repeat), pytest.param(2, marks=pytest.mark.core)]
)
def test_a_killed_rank_is_blamed_not_the_peers_that_mpi_aborts(lab, tmp_path, rank):
    job = lab.mpirun(tmp_path, [FAULTS, "large_messages_until_told"], NEVER)
    running_ranks(job, 4)[rank].kill()
    assert f"on host h{rank}" in verdict(lab, job, "crashed", [rank])["summary"]


def test_a_frozen_host_is_unreachable(lab, tmp_path):
    job = lab.mpirun(tmp_path, [FAULTS, "healthy_until_told"], SHORT)
    running_ranks(job, 4)
    # From outside the lab: a heading, each rank, and the age of each host's word.
    job.wait_until(lambda: len(ddp_command("status", job.run_dir).stdout.splitlines()) == 1 + 4 + 3)
    # A host that falls silent is judged by the timeout that it last published.
    job.wait_until(
        lambda: [s.outline.hang_timeout_s for s in published(job.run_dir)] == [TIMEOUT_S] * 3
    )
    lab.signal("h3", signal.SIGSTOP)
    job.wait_until(lambda: job.process.poll() is not None)
    assert (job.report["cause"], job.report["culprits"]) == ("unreachable", [3])
    assert job.process.returncode != 0
    lab.signal("h3", signal.SIGCONT)  # it wakes to find the job over, and changes nothing
    assert "host h3" in verdict(lab, job, "unreachable", [3])["summary"]


def test_ddp_run_goes_on_without_a_host_that_died(lab, tmp_path):
    program = ["python", FAULTS, "large_messages_until_told"]
    job = lab.ddp(tmp_path, ["run", "-n", 3, "-H", "h1,h2,h3", "--max-restarts", 1, "--", *program])
    running_ranks(job)
    job.wait_until(lambda: len(list(job.run_dir.glob("live/*/hosts/[!.]*"))) == 3)
    lab.signal("h3", signal.SIGSTOP)  # so that none of its processes sees another die
    lab.signal("h3", signal.SIGKILL)
    assert "restart 1 of 1: unreachable, so now without host h3" in job.succeed().output


@pytest.mark.repeat
def test_ddp_run_warns_of_a_launcher_that_waits_for_a_host(lab, tmp_path):
    lab.at_login("h3", f"until [ -e {tmp_path}/go ]; do sleep 0.1; done")
    impatient = "import ddp_watchdog.supervise.helpers as h; h.START_WITHIN_S = 1; "
    impatient += "from ddp_watchdog.commands.main import main; raise SystemExit(main())"
    run = ["run", "-n", 2, "-H", "h1,h3", "--", "python", FAULTS, "healthy_until_told"]
    job = lab.python(tmp_path, ["-c", impatient, *run])
    job.wait_until(lambda: "may be waiting for a host" in job.output)
    (tmp_path / "go").touch()
    assert job.succeed().output.count("warning") == 1
    assert (tmp_path / "running-1").exists()


@pytest.mark.repeat
def test_ctrl_c_blames_nobody(lab, tmp_path):
    job = lab.mpirun(tmp_path, [FAULTS, "large_messages_until_told"], NEVER)
    running_ranks(job, 4)
    job.process.send_signal(signal.SIGINT)
    assert (job.finish().report["cause"], job.report["culprits"]) == ("cancelled", [])


@pytest.mark.repeat
@pytest.mark.parametrize(
    ("case", "cause", "culprits"),
    [
        ("a_mismatch_long_gone_from_the_journal", "mismatch", [2]),
        ("stall_across_derived_communicators", "stalled", [2]),
    ],
)
def test_a_watched_program_is_judged_across_hosts(lab, tmp_path, case, cause, culprits):
    env = SHORT if cause == "stalled" else NEVER
    job = lab.mpirun(tmp_path, [*WATCH, f"case_{case}"], env, hosts="h1:1,h2:1,h3:1")
    report = verdict(lab, job, cause, culprits)
    assert report["transport"]["iface"] == "10.71.1.0/24"


def test_a_healthy_rank_on_another_host_is_left_alone(lab, tmp_path):
    job = lab.mpirun(tmp_path, [FAULTS, "rank-3", "busy"], {"DDP_HANG_TIMEOUT": "1"}).succeed()
    assert job.left_files == []
    assert lab.journal_folders() == []


@pytest.mark.repeat
@pytest.mark.alone
def test_a_slow_rank_on_another_host_is_named_once(lab, tmp_path):
    finding = only_finding(lab.mpirun(tmp_path, [FAULTS, "rank_two_is_slow"]))
    assert finding["summary"].startswith("rank 2 on host h2 is slow")
    assert finding["where"]["function"] == "rank_two_is_slow"


def test_a_slow_link_is_not_a_hang_and_blames_no_rank(lab, tmp_path):
    lab.slow_down("h3", "32mbit")
    job = lab.mpirun(tmp_path, [FAULTS, "large_messages_until_told"], {"DDP_HANG_TIMEOUT": "0.5"})
    finding = only_finding(job)
    assert (finding["kind"], finding["why"], finding["ranks"]) == ("slow", "network", [])
    assert "Data from h3 to" in finding["summary"]


@pytest.mark.repeat
def test_dropped_large_packets_fail_the_start_up_check_and_ddp_run_moves_on(lab, tmp_path):
    lab.drop_large_packets("h3")
    run = ["run", "-n", 4, "-H", "h1:2,h2,h3", "--max-restarts", 1, "--", "python", *TRAIN]
    job = lab.ddp(tmp_path, run, QUICK)
    job.wait_until(lambda: "ddp: transport" in job.output)
    report = json.loads((job.succeed().run_dir / "attempts/1/report.json").read_text())
    assert (report["cause"], report["culprits"]) == ("transport", [])
    assert report["collective"]["bytes"] == 4 << 20
    assert {blocked["to"] for blocked in report["transport"]["blocked"]} == {"h3"}
    assert "--transport tcp --iface 10.71.2.0/24" in report["advice"][0]
    assert any("Allreduce" in frame for frame in report["ranks"][0]["native"])
    assert "TCP on eth2 (10.71.2.0/24), confirmed" in job.output
    assert (job.run_dir / "model.safetensors").exists()


@pytest.mark.repeat("core")
@pytest.mark.core
def test_a_network_that_fails_in_mid_run_is_found_soon_after_the_timeout(lab, tmp_path):
    job = lab.mpirun(tmp_path, [FAULTS, "large_messages_until_told"], SHORT)
    running_ranks(job, 4)
    lab.drop_large_packets("h2")
    report = verdict(lab, job, "transport", [])
    assert report["collective"]["label"] == "payload"
    assert report["waited_s"] <= TIMEOUT_S + 5  # by the monitor's own clock


def test_reset_connections_are_the_transports_fault(lab, tmp_path):
    job = lab.mpirun(tmp_path, [FAULTS, "large_messages_until_told"], SHORT)
    running_ranks(job, 4)
    lab.filter("h2", "iifname eth1 meta l4proto tcp reject with tcp reset")
    verdict(lab, job, "transport", [])


@pytest.mark.repeat
def test_hosts_that_share_no_folder_say_so_and_their_copies_merge(lab, tmp_path):
    folders = list(lab.unshare(tmp_path / "run").values())
    env = {"DDP_HANG_TIMEOUT": "0.5", "DDP_IFACE": "eth1"}
    job = lab.mpirun(tmp_path, [FAULTS, "rank-2", "blocked"], env).finish()
    assert job.output.count("they do not see the same one") == 1
    assert "ddp: undecided" in job.output
    assert job.report["culprits"] == []

    merged = json.loads(ddp_command("report", *folders, "--json").stdout)
    assert (merged["cause"], merged["culprits"], merged["waiting"]) == ("stalled", [2], [0, 1, 3])
    assert marked_line("blocked") in lines_of(merged["ranks"][2])
    for folder in folders[1:]:
        shutil.copytree(folder, job.run_dir, dirs_exist_ok=True)
    assert "rank 2 stalled" in ddp_command("report", job.run_dir).stdout


def test_hosts_whose_view_of_the_folder_lags_still_agree(lab, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "backing").mkdir()
    with lab.cached_views(tmp_path / "backing", tmp_path / "run", lag_s=2):
        job = lab.mpirun(tmp_path, [FAULTS, "rank-2", "blocked"], {"DDP_HANG_TIMEOUT": "1"})
        job.finish()
    report = json.loads((tmp_path / "backing/report.json").read_text())
    assert (report["cause"], report["culprits"], report["waiting"]) == ("stalled", [2], [0, 1, 3])
    assert job.output.count("ddp: ") == 1


def test_an_interface_that_one_host_lacks_is_refused_once(lab, tmp_path):
    lab.run("h3", "ip address add 10.71.9.3/24 dev eth1")
    job = lab.mpirun(tmp_path, [*TRAIN, "--iface", "10.71.9.0/24"]).finish()
    lab.run("h3", "ip address del 10.71.9.3/24 dev eth1")
    assert job.returncode == 2
    assert job.output.count("Host h1 has docker0 (10.17.0.1/16), eth1 (10.71.1.1/24)") == 1
    assert job.left_files == []


def doctor(lab, folder):
    job = lab.mpirun(folder, ["doctor", "--json"], program="ddp").finish()
    record, _ = json.JSONDecoder().raw_decode(job.output[job.output.index("{") :])
    assert record["ok"] == (job.returncode == 0), job.output
    problems = [f for f in record["findings"] if f["level"] != "ok"]
    assert all(finding["fix"] for finding in problems)
    return record, [finding["message"] for finding in problems]


@pytest.mark.repeat
def test_the_doctor_names_a_slow_pair_and_an_odd_host(lab, tmp_path):
    lab.slow_down("h3", "2mbit")
    odd = tmp_path / "odd" / "torch-2.6.0.dist-info"
    odd.mkdir(parents=True)
    (odd / "METADATA").write_text("Name: torch\nVersion: 2.6.0\n")
    lab.at_login("h2", f"export PYTHONPATH={odd.parent}")
    record, problems = doctor(lab, tmp_path)
    assert not record["ok"]
    assert problems[0].startswith("torch differs: host h2 has 2.6.0; the others have 2.")
    assert sorted(text.partition(" is slow")[0] for text in problems[1:]) == [
        "the link between h1 and h3",
        "the link between h2 and h3",
    ]


def test_the_doctor_names_a_dead_pair(lab, tmp_path):
    lab.filter("h3", "ip saddr 10.71.1.2 drop")
    record, problems = doctor(lab, tmp_path)
    assert not record["ok"]
    assert [text for text in problems if "slow" not in text] == [
        "the link between h2 and h3 is dead"
    ]
    assert lab.journal_folders() == []
