"""How long a host waits for the others before MPI starts."""

from types import SimpleNamespace
from unittest import mock

import pytest

from ddp_launch.transport import rendezvous
from ddp_launch.transport.selection import Host
from ddp_watchdog.peers.relay import open_mailbox


@pytest.mark.parametrize(("start_up_s", "waited_s"), [(0, 15), (20, 35), (3600, 60)])
def test_a_host_that_started_slowly_waits_longer_for_the_others(tmp_path, start_up_s, waited_s):
    slept = []
    clock = SimpleNamespace(
        monotonic=lambda: sum(slept), time=lambda: start_up_s, sleep=slept.append
    )
    launch = SimpleNamespace(rank=0, local_rank=0, local_size=1, size=2, job="job")
    mailbox = open_mailbox(tmp_path / "job", True)
    with (
        mock.patch.object(rendezvous, "time", clock),
        mock.patch("psutil.Process.create_time", return_value=0),
    ):
        plan = rendezvous.rendezvous(mailbox, launch, Host("n1", (), ()), "run", decide=None)
    assert plan == rendezvous.TransportPlan()
    assert sum(slept) - mailbox.lag_s == pytest.approx(waited_s, abs=0.6)  # a sleep is 0.5 s
