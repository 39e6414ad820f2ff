"""Verdicts from the logs of real jobs, and restarts, alerts and metrics of watched ones."""

import http.server
import json
import re
import subprocess
import threading
from pathlib import Path

import pytest

from launching import PROGRAMS, QUICK, ddp_command
from tiers import repeats_but
from verdicts import SHORT

pytestmark = pytest.mark.slow

MANUAL = Path(__file__).parents[2] / "docs/on-call.md"
# With dumps, each verdict holds even if torchrun ends a victim before it has printed its error.
DEAD_JOBS = [
    ("other_call", "mismatch", [1]),
    ("healthy", None, []),
    ("first_stalls", "stalled", [0]),
    ("two_stall", "stalled", [1, 3]),
    ("stalls_after_a_handled_error", "stalled", [2]),
    ("stalls_behind_a_subgroup", "stalled", [3]),
    ("stalls_after_messages", "stalled", [1]),
    ("victims_handle_their_error", "stalled", [2]),
    ("raises", "crashed", [2]),
    ("killed", "crashed", [1]),
    ("segfault", "crashed", [3]),
]
FAILS_ONCE = """
import os, sys, time
from mpi4py import MPI
world = MPI.COMM_WORLD
world.Barrier()
if world.rank == 1 and sys.argv[1] == "raises":
    raise ValueError("$(touch was-run)")
if world.rank == 1 and sys.argv[1] == "differs":
    world.bcast(0)
if world.rank == 1 and sys.argv[1] == "stalls" and os.environ["DDP_RESTART_COUNT"] == "0":
    time.sleep(600)
world.Barrier()
"""


def from_logs(job):
    result = ddp_command("report", "--json", "--logs", job.folder)
    report = json.loads(result.stdout)
    return (report["cause"], report["culprits"]) if report else (None, [])


@pytest.mark.parametrize(("case", "cause", "culprits"), repeats_but(DEAD_JOBS, "other_call"))
def test_what_torchrun_leaves_gives_the_verdict(start, case, cause, culprits):
    command = ["--standalone", "--nproc-per-node", 4, PROGRAMS / "without_watchdog.py", case]
    env = QUICK | {"GLOO_SOCKET_IFNAME": "lo"}
    job = start([*command, "dumps"], 0, env=env, program="torchrun").finish()
    assert from_logs(job) == (cause, culprits), job.output


@pytest.mark.parametrize(
    "fault", repeats_but(["os.kill(os.getpid(), 9)", "world.Abort(5)"], "os.kill(os.getpid(), 9)")
)
def test_what_mpirun_leaves_gives_the_verdict(start, fault):
    program = "import os; from mpi4py.MPI import COMM_WORLD as world; world.Barrier()\n"
    job = start(["-c", f"{program}if world.rank == 1: {fault}\nworld.Barrier()"], 2).finish()
    assert from_logs(job) == ("crashed", [1]), job.output


@pytest.fixture
def webhook():
    """The manual's command for a chat, aimed at a server on loopback, and what that has got."""
    events = []

    class Chat(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            events.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Chat) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = re.search(r"DDP_NOTIFY='(curl .*)'", MANUAL.read_text())[1]
        url = f"http://127.0.0.1:{server.server_port}/"
        yield {"DDP_NOTIFY": command, "WEBHOOK_URL": url, "no_proxy": "127.0.0.1"}, events
        server.shutdown()


def watched(start, tmp_path, fault, env, command=("watch",), launcher=("mpirun", "-n", 2)):
    (tmp_path / "job.py").write_text(FAILS_ONCE)
    words = [*command, "--max-restarts", 3, "--", *launcher, "python"]
    words += ["-m", "ddp.watch"] * (not launcher)
    return start([*words, "job.py", fault, "--key=secret"], 0, env=env, program="ddp").finish()


@pytest.mark.parametrize(
    "how",
    [{}, pytest.param({"command": ("run", "-n", 2), "launcher": ()}, marks=pytest.mark.repeat)],
)
def test_a_stalled_job_is_restarted_and_the_chat_is_told_once(start, tmp_path, webhook, how):
    env, events = webhook
    job = watched(start, tmp_path, "stalls", env | SHORT | {"SLURM_JOB_ID": None}, **how)
    assert job.returncode == 0, job.output
    restart, verdict = sorted(events, key=lambda event: event["event"])
    assert (restart["event"], verdict["event"]) == ("restart", "verdict")
    assert "rank 1 stalled at job.py:11" in verdict["text"] and "restart 1 of 3" in restart["text"]
    assert verdict["record"] == json.loads((job.run_dir / "attempts/1/report.json").read_text())
    assert (verdict["record"]["program"], verdict["run_dir"]) == ("job.py", str(job.run_dir))
    assert "secret" not in json.dumps(events)


@pytest.mark.parametrize(
    ("fault", "told", "reason"),
    repeats_but(
        [
            ("raises", ["restart", "verdict", "verdict"], "the same exception came"),
            ("differs", ["verdict"], "the program would fail in the same way"),
        ],
        "raises",
    ),
)
def test_a_fault_of_the_program_is_not_tried_for_ever(
    start, tmp_path, webhook, fault, told, reason
):
    env, events = webhook
    job = watched(start, tmp_path, fault, env)
    assert job.returncode != 0 and f"No restart: {reason}" in job.output, job.output
    assert sorted(event["event"] for event in events) == told
    assert not (tmp_path / "was-run").exists()
    metrics = ddp_command("status", job.run_dir, "--prometheus").stdout
    failed = re.findall(r'ddp_job_failed{.*cause="(\w+)"} 1', metrics)
    assert failed == [job.report["cause"]] and re.search(r"ddp_job_running{.*} 0", metrics)


def test_a_notifier_that_hangs_is_ended_and_changes_no_status(start):
    words = ["watch", "--notify", "cat > event; sleep 600", "--", "sh", "-c", "exit 7"]
    job = start(words, 0, program="ddp").finish()  # which also fails if a process is left
    assert job.returncode == 7 and "the --notify command was ended" in job.output
    assert json.loads((job.folder / "event").read_text())["record"] is None


def test_the_state_of_a_live_job_for_programs(start, tmp_path):
    program = (
        "import os, time; from mpi4py.MPI import COMM_WORLD as world; world.Barrier()\n"
        "while world.rank and not os.path.exists('go'): time.sleep(0.05)\n"
        "world.Barrier()"
    )
    run_dir = tmp_path / 'a "run"\\\nb'
    words = ["watch", "--run-dir", run_dir, "--", "mpirun", "-n", 2, "python", "-c", program]
    job = start(words, 0, program="ddp")

    def rank_0_waits():
        state = json.loads(ddp_command("status", run_dir, "--json").stdout or "{}")
        calls = [rank["call"][:10] for rank in state.get("ranks", ())]
        return calls == ["barrier #2", ""] and state

    state = job.wait_until(rank_0_waits)
    assert (state["run_dir"], state["running"], state["findings"]) == (str(run_dir), True, [])
    assert [rank["state"] for rank in state["ranks"]] == ["waiting", "running"]
    metrics = ddp_command("status", run_dir, "--prometheus").stdout
    subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
    assert re.search(r'ddp_rank_state{.*rank="0".*state="waiting"} 1\n', metrics)
    assert re.search(r"ddp_job_running{.*} 1\n", metrics)
    (tmp_path / "go").touch()
    assert job.finish().returncode == 0
