"""`ddp.Checkpoints` in a loop of one's own."""

import collections
import os
import random
import time
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import ddp
from cases import run_cases
from ddp.checkpoint import writing
from own_code import NoisyPoints

comm = ddp.init()


class Interrupted(Exception):
    pass


def train(folder, sharded, fail_at=None):
    torch.manual_seed(comm.rank)
    np.random.seed(0)
    random.seed(0)
    layers = nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 4, (2, 1)), nn.BatchNorm2d(4), nn.Dropout()
    module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 3))
    model = ddp.DistributedDataParallel(module.to(memory_format=torch.channels_last))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if sharded:
        optimizer = ddp.ShardedOptimizer(model, torch.optim.NAdam)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2])
    loader = ddp.DataLoader(NoisyPoints(), batch_size=8)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}
    with ddp.Checkpoints(state, every_steps=7 if sharded else 5, folder=folder) as checkpoints:
        began = checkpoints.steps
        for _ in loader.epochs(3):
            for batch in loader:
                if batch.step == fail_at:
                    wait_for(lambda: any(name[0] != "." for name in os.listdir(folder)))
                    raise Interrupted
                optimizer.zero_grad()
                (nn.functional.cross_entropy(model(batch.data[0]), batch.data[1])).backward()
                optimizer.step()
                checkpoints.step()
            schedule.step()
    return began, checkpoints.steps, module.state_dict()


def wait_for(condition):
    deadline = time.monotonic() + 30
    while True:
        try:
            if condition():
                return
        except FileNotFoundError:
            pass
        assert time.monotonic() < deadline
        time.sleep(0.01)


def case_the_programs_default_device_is_not_used_for_our_own_tensors():
    """`meta` stands in for a GPU."""
    module, x = nn.Conv2d(2, 4, 2).to(memory_format=torch.channels_last), torch.ones(1, 2, 2, 2)
    module.register_buffer("empty", torch.zeros(0))
    with torch.device("meta"):
        for began in (0, 1):
            model = ddp.DistributedDataParallel(module)
            with ddp.Checkpoints({"model": model}, every_steps=1, folder="default") as checkpoints:
                assert checkpoints.steps == began
                module.zero_grad()
                model(x * comm.rank).sum().backward()
                checkpoints.step()
        assert comm.any(comm.rank == 1)
    assert module.weight.grad.eq((comm.size - 1) / 2).all()


def case_an_interrupted_loop_ends_with_the_same_state_on_each_rank():
    for sharded in (False, True):
        *_, expected = train(f"whole-{sharded}", sharded)
        with pytest.raises(Interrupted):
            train(f"parts-{sharded}", sharded, fail_at=9)
        for began in (7 if sharded else 5, 21):
            *steps, state = train(f"parts-{sharded}", sharded)
            assert steps == [began, 21]
            torch.testing.assert_close(state, expected, rtol=0, atol=0)


def case_ranks_that_do_not_see_rank_0s_folder_send_it_their_state():
    *_, expected = train("in view", sharded=True)
    for began in (0, 21):
        *steps, state = train(f"unshared-{comm.rank}", sharded=True)
        assert steps == [began, 21]
        torch.testing.assert_close(state, expected, rtol=0, atol=0)
    assert not os.path.exists("unshared-1")


def case_plain_values_come_back_as_they_were():
    values = {
        "numbers": [1, 2.5, float("inf"), None, True, "é"],
        (1, "key"): {3: (4, {5})},
        "counter": collections.Counter("aab"),
    }
    tensors = {
        "complex": torch.randn(3, dtype=torch.complex128),
        "half": torch.randn(3).bfloat16(),
        "scalar": torch.tensor(True),
        "empty": torch.empty(0, 2),
        "transposed": torch.randn(2, 3).t(),
        "sparse": torch.eye(3).to_sparse(),
        "array": np.arange(3, dtype=np.uint32),
    }
    for tensor in (tensors["complex"], tensors["half"], tensors["transposed"]):
        comm.broadcast(tensor)
    with ddp.Checkpoints({"values": values, "tensors": tensors}, folder="values") as checkpoints:
        checkpoints.save()
    back = {"values": {}, "tensors": {}}
    with ddp.Checkpoints(back, folder="values"):
        assert back["values"] == values
        assert isinstance(back["values"]["counter"], collections.Counter)
        torch.testing.assert_close(back["tensors"], tensors, rtol=0, atol=0)


def case_a_slow_write_holds_up_neither_training_nor_later_changes():
    state, real = {"weights": torch.zeros(3)}, writing.write_synced

    def after_training(path, content):
        wait_for(lambda: state["weights"][0] == 4)
        return real(path, content)

    slowly = mock.patch.object(writing, "write_synced", after_training)
    with slowly, ddp.Checkpoints({"state": state}, every_steps=1, folder="slow") as checkpoints:
        for _ in range(3):
            state["weights"] += 1
            checkpoints.step()
        state["weights"] += 1
    assert sorted(os.listdir("slow")) == ["step-00000001", "step-00000003"]
    first = load_file("slow/step-00000001/rank-0.safetensors")
    assert first["state/weights"].tolist() == [1, 1, 1]


def case_time_alone_brings_a_checkpoint():
    with ddp.Checkpoints({}, every_minutes=0.005, folder="timed") as checkpoints:
        time.sleep(0.4 * comm.rank)
        checkpoints.step()
        wait_for(lambda: "step-00000001" in os.listdir("timed"))


def case_what_cannot_be_saved_is_refused_on_every_rank():
    with pytest.raises(ddp.UsageError, match="'count', which is a int"):
        ddp.Checkpoints({"count": 3}).__enter__()
    refused = pytest.raises(ddp.UsageError, match="cannot hold extra/f, which is a function")
    with refused, ddp.Checkpoints({"extra": {"f": train}}, folder="odd") as checkpoints:
        checkpoints.save()
    with ddp.Checkpoints({}, folder="busy"), pytest.raises(ddp.UsageError, match="live job"):
        ddp.Checkpoints({}, folder="busy").__enter__()


if __name__ == "__main__":
    run_cases(globals())
