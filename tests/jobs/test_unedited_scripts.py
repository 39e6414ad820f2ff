"""Other people's training scripts give the same weights under `ddp watch`, to the bit."""

import pytest
import torch

from environments import environment_without_us
from launching import PROGRAMS
from ports import reserved_port
from tiers import repeats_but

pytestmark = pytest.mark.examples

_LAUNCHERS = {
    "gpt": "-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 "
    "--master-port={port}",
    "hugging_face": "-m accelerate.commands.launch --multi_gpu --num_processes=2 "
    "--main_process_port={port}",
    "lightning": "",
}


@pytest.mark.parametrize("name", repeats_but(_LAUNCHERS, "gpt"))
def test_watching_changes_no_weight(start, tmp_path, name):
    python = environment_without_us(tmp_path / "theirs", ["mpi4py"], keeping=["psutil"])
    for weights, watch in (("plain.pt", []), ("watched.pt", ["ddp", "watch", "--"])):
        launcher = _LAUNCHERS[name].format(port=reserved_port()).split()
        program, *arguments = (
            *watch,
            python,
            *launcher,
            PROGRAMS / "unedited_scripts.py",
            name,
            weights,
        )
        env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        job = start(arguments, ranks=0, env=env, program=program).succeed()
    (plain, _), (watched, calls) = (torch.load(tmp_path / f"{n}.pt") for n in ("plain", "watched"))
    torch.testing.assert_close(watched, plain, rtol=0, atol=0)
    assert calls >= 10
    assert "ddp:" not in job.output
