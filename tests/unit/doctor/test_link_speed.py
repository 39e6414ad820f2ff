import pytest

from ddp.doctor.link_speed import measure

HOSTS = ("a", "b")


def echoes(megabits, delay_s, burst=0):
    """A simulated link, and the list of the times that it gave."""
    times, free = [], [burst]

    def time_echo(size):
        unpaid = min(size, free[0])
        free[0] -= unpaid
        times.append(delay_s + 2 * (size - unpaid) * 8 / megabits / 1e6)
        return times[-1]

    return time_echo, times


@pytest.mark.parametrize("megabits", [1, 5.3, 21, 100, 1000, 100_000])
def test_a_link_is_measured_well_inside_a_round(megabits):
    time_echo, times = echoes(megabits, delay_s=20e-6)
    link = measure(HOSTS, time_echo)
    # The delay counts as time on the wire, which matters only on the fastest link.
    assert link.megabits == pytest.approx(megabits, rel=0.02)
    assert link.lost_bytes is None
    assert sum(times) < 3


def test_a_busy_host_does_not_pass_for_a_slow_link():
    time_echo, _ = echoes(1000, delay_s=0.065)
    assert measure(HOSTS, time_echo).megabits > 750


def test_a_burst_does_not_hide_a_rate_limit_even_on_a_busy_host():
    time_echo, _ = echoes(2, delay_s=0.11, burst=64 << 10)
    assert measure(HOSTS, time_echo).megabits <= 2


def test_the_size_that_is_lost_is_named():
    link = measure(HOSTS, lambda size: 1e-4 if size < 1500 else None)
    assert (link.latency_us, link.megabits, link.lost_bytes) == (50, None, 64 << 10)
