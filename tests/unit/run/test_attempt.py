"""What `ddp run` learns about a launch on several hosts from the run folder."""

from unittest import mock

from ddp_launch.run import attempt as attempt_module
from ddp_launch.run.attempt import LIVE, START_WITHIN_S, Attempt


def test_a_slow_start_gets_one_warning_and_is_still_noticed(tmp_path, monkeypatch, capfd):
    clock = mock.Mock(**{"monotonic.return_value": 0.0})
    monkeypatch.setattr(attempt_module, "time", clock)
    attempt = Attempt(
        mock.Mock(returncode=None),
        run_dir=tmp_path,
        prefix="second-",
        may_wait_for_hosts=True,
        when_under_way=mock.Mock(),
        lost_hosts=mock.Mock(**{"give_up_any.return_value": False}),
    )
    (tmp_path / LIVE / "first-job").mkdir(parents=True)
    attempt.look()
    assert capfd.readouterr().err == ""

    clock.monotonic.return_value = START_WITHIN_S + 1
    attempt.look()
    attempt.look()
    assert capfd.readouterr().err.count("no rank has shown itself") == 1
    assert not attempt.has_started

    (tmp_path / LIVE / "second-job").mkdir()
    attempt.look()
    assert attempt.has_started
