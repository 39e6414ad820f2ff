"""Training over real verbs, on software RoCE. It proves correctness, and says nothing of speed."""

import json

import pytest
import torch
from safetensors.torch import load_file

from emulator import run_in_guest
from launching import QUICK_START
from tolerances import SGD_ROUNDING
from verdicts import FAULTS

# A guest takes both cores, and the first one unpacks the kernel for the next.
pytestmark = [pytest.mark.rdma, pytest.mark.alone]

STEPS, GRADIENT_BYTES, MTU = 20, 340_000, 1024
TRAIN = f"-m ddp.train --steps {STEPS} --optimizer sgd --no-shm"
COUNT_PACKETS = """
export DDP_START_TIMEOUT=600
packets() { cat /sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts >> packets.txt; }
packets
"""
TRAINING = f"""
ddp run -n 2 -x PYTHONPATH={QUICK_START} -- python {TRAIN} --transport ib --run-dir ib > ib.txt 2>&1
packets
"""
# Emulated, torch takes minutes to start, so the job that fails does without it.
FAILING = f"""
ddp run -n 2 --max-restarts 1 --hang-timeout 20 --transport ib --no-shm --run-dir failing -- \\
    python {FAULTS} large_messages_until_told > failing.txt 2>&1 &
until [ -s running-1 ] || ! kill -0 $!; do sleep 1; done
ip link set eth0 down
until [ -d failing/attempts ] || ! kill -0 $!; do sleep 1; done
ip link set eth0 up
packets
wait $!; echo $? > failing.status
packets
"""


def packets(guest):
    return list(map(int, (guest / "packets.txt").read_text().split()))


def test_rdma_carries_the_gradients_and_gives_the_weights_of_tcp(tmp_path, start):
    guest = run_in_guest(tmp_path, COUNT_PACKETS + TRAINING, deadline_s=900)
    output = (guest / "ib.txt").read_text()
    assert "RDMA on rxe0:1, confirmed by its counters" in output
    assert packets(guest)[1] - packets(guest)[0] > STEPS * 2 * GRADIENT_BYTES / MTU
    over_tcp = start([*TRAIN.split(), "--transport", "tcp"], ranks=2).succeed()
    assert "TCP on lo, confirmed by its counters" in over_tcp.output
    weights = [load_file(run / "model.safetensors") for run in (guest / "ib", over_tcp.run_dir)]
    torch.testing.assert_close(*weights, rtol=0, atol=SGD_ROUNDING)


@pytest.mark.repeat
def test_a_failed_link_is_the_transports_fault_and_the_job_finishes_on_tcp(tmp_path):
    guest = run_in_guest(tmp_path, COUNT_PACKETS + FAILING, deadline_s=600)
    output = (guest / "failing.txt").read_text()
    assert (guest / "failing.status").read_text() == "0\n", output
    report = json.loads((guest / "failing/attempts/1/report.json").read_text())
    assert (report["cause"], report["culprits"]) == ("transport", []), output
    assert [(p["name"], p["state"]) for p in report["transport"]["ports"]] == [("rxe0:1", "DOWN")]
    assert "restart 1 of 1: the transport failed, so now with --transport tcp" in output
    at_first, at_the_restart, at_the_end = packets(guest)
    assert at_first < at_the_restart == at_the_end
