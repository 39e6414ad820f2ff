"""How long a standby pauses between its imports. The clocks here are made up."""

from types import SimpleNamespace

import pytest

from ddp_launch.standby import pacing


@pytest.mark.parametrize(
    ("idle_cores", "released_at_s", "paused_s"), [(0, 1e9, 200), (4, 1e9, 0.6), (0, 3, 3)]
)
def test_a_second_of_imports_is_earned_from_idle_time(
    monkeypatch, idle_cores, released_at_s, paused_s
):
    clock = SimpleNamespace(now=0.0, used=5.0)
    clock.monotonic, clock.process_time = lambda: clock.now, lambda: clock.used

    def wait(seconds):
        clock.now += seconds
        return clock.now >= released_at_s

    monkeypatch.setattr(pacing, "time", clock)
    monkeypatch.setattr(pacing, "idle_s", lambda: 1000 + idle_cores * clock.now)
    pacer = pacing.Pacer(SimpleNamespace(wait=wait), standbys=2)
    clock.used += 1
    pacer.find_spec("torch")
    assert clock.now == pytest.approx(paused_s, abs=0.21)
