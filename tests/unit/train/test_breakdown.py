"""The closing account of a step."""

from types import SimpleNamespace

import pytest

from ddp.train.output.breakdown import Breakdown


def account(exposed_s, hosts, compress=None, shares=True):
    world = SimpleNamespace(
        journal=SimpleNamespace(waited_s=0.0),
        hosts=[[host] for host in range(hosts)],
        job=SimpleNamespace(may_share_memory=shares),
        exchange=lambda *_: [[0, 1, 1, exposed_s, 0, 0, 0]],
    )
    return Breakdown(world).summary(1, compress)


@pytest.mark.parametrize(
    ("job", "option"),
    [
        ((2,), "--compress powersgd"),
        ((2, "bf16"), "--compress powersgd"),
        ((2, "powersgd"), "--batch-size"),
        ((1, None, False), "--no-shm"),
        ((1,), "--batch-size"),
    ],
)
def test_an_option_is_named_once_communication_is_over_a_third(job, option):
    assert option in account(1.1, *job).splitlines()[-1]
    assert "--" not in account(0.9, *job)
