"""Each event of a job is sent once, whichever host's `ddp watch` sees it first."""

import json
import shlex

import pytest

from ddp_watchdog.model.finding import Finding, Trouble
from ddp_watchdog.model.verdict import Cause
from ddp_watchdog.report.findings import save_finding
from ddp_watchdog.report.record import Report
from ddp_watchdog.report.storage import save_report, shelve_report
from ddp_watchdog.supervise.notifying import Notifier
from ddp_watchdog.system.host_facts import program_name


def fail(run_dir, cause, time="1"):
    words = {"culprits": [], "waiting": [], "collective": None, "advice": [], "ranks": []}
    save_report(Report(cause=Cause(cause), summary=cause, time=time, **words), run_dir, False)


def sent_by(hosts, tmp_path):
    for host in hosts:
        host.close()
    events = [json.loads(path.read_text()) for path in tmp_path.glob("event.*")]
    return sorted((event["event"], event["text"].rpartition(": ")[2]) for event in events)


@pytest.fixture
def hosts(tmp_path):
    command = f'cat > "$(mktemp -p {shlex.quote(str(tmp_path))} event.XXXXXX)"'
    return [Notifier(command, tmp_path / "run") for _ in range(2)]


def test_two_hosts_send_each_event_once_also_after_it_was_shelved(tmp_path, hosts):
    run_dir = tmp_path / "run"
    save_finding(Finding(kind=Trouble.SLOW, ranks=(1,), summary="slow"), run_dir, False)
    fail(run_dir, "stalled")
    hosts[0].look()
    shelve_report(run_dir)
    fail(run_dir, "crashed", time="2")
    for host in [*reversed(hosts), *hosts]:
        host.look()
    told = [("finding", "slow"), ("verdict", "crashed"), ("verdict", "stalled")]
    assert sent_by(hosts, tmp_path) == told


def test_a_verdict_that_another_host_may_replace_waits_for_the_end(tmp_path, hosts):
    fail(tmp_path / "run", "cancelled")
    hosts[0].look()
    fail(tmp_path / "run", "crashed", time="2")
    hosts[0].look(has_ended=True)
    assert sent_by(hosts, tmp_path) == [("verdict", "crashed")]


def test_a_command_that_fails_gives_a_warning(tmp_path, capfd):
    notifier = Notifier("exit 3", tmp_path)
    notifier.failed_without_report(1)
    notifier.close()
    assert capfd.readouterr().err == "ddp: warning: the --notify command failed with code 3.\n"


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("/env/bin/python3.12 -u -W ignore src/fit.py --token=abc", "fit.py"),
        ("python -m ddp.watch -m models.fit abc", "models.fit"),
        ("python -uc token='abc'", "python"),
        ("./solver abc", "solver"),
    ],
)
def test_the_programs_name_has_none_of_its_arguments(command, name):
    assert program_name(command.split()) == name
