"""`ddp.Checkpoints` in a loop of one's own."""

import collections
import itertools
import os
import random
import shutil
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import ddp
import small_commit
from cases import run_cases
from ddp.checkpoint import writing
from ddp.horovod.elastic import running
from ddp.session import current_session
from ddp_launch import checkpoint_store as store
from own_code import NoisyPoints

SAMPLES = Path(__file__).parents[1] / "samples"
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


class Reader:
    def __init__(self, offset):
        self.offset = offset

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"]


def objects_of_a_rank(seed):
    """Of the tensors, only those of `shared` and `teacher` are alike on all ranks."""
    torch.manual_seed(seed)
    shared, teacher = ddp.DistributedDataParallel(nn.Linear(300, 300)), nn.Linear(300, 300)
    shared.module.generator = torch.Generator().manual_seed(seed + comm.rank)
    torch.manual_seed(seed + comm.rank)
    head = nn.Linear(300, 2 + comm.rank)
    optimizer = torch.optim.Adam([*shared.parameters(), *head.parameters()])
    head(shared(torch.randn(300))).sum().backward()
    optimizer.step()
    values = {"best": seed, "seen": {seed + comm.rank: np.arange(seed + comm.rank)}}
    values["one of"] = torch.eye(2)[(seed + comm.rank) % 2]  # of which the sum is the same
    objects = {"shared": shared, "teacher": teacher, "head": head, "optimizer": optimizer}
    alone = {f"only on {comm.rank}": {"seed": seed}}
    return objects | alone | {"reader": Reader(seed + comm.rank), "values": values}


def states(objects):
    found = {n: o if isinstance(o, dict) else o.state_dict() for n, o in objects.items()}
    found["optimizer"] = found["optimizer"]["state"]
    return found | {"drawn": torch.rand(3, generator=objects["shared"].module.generator)}


def case_whatever_differs_comes_back_to_its_rank_and_the_rest_is_stored_once():
    saved, resumed = objects_of_a_rank(7), objects_of_a_rank(0)
    with ddp.Checkpoints(saved, folder="own") as checkpoints:
        checkpoints.step()
    with ddp.Checkpoints(resumed, folder="own"):
        torch.testing.assert_close(states(resumed), states(saved), rtol=0, atol=0)
    stored = load_file("own/step-00000001/rank-1.safetensors")
    assert "head/weight" in stored
    assert max(tensor.numel() for tensor in stored.values()) < 300 * 300


def copy_with_ranks(source, target, ranks):
    """A checkpoint as one rank would have saved it, or as three, of which two were alike."""
    if comm.rank == 0:
        (partial := Path(target, ".partial")).mkdir(parents=True)
        step, names = Path(source, "step-00000001"), [store.part_name(r) for r in (0, 1, 1)]
        sums = {
            (part := store.part_name(rank)): store.write_synced(
                partial / part, (step / names[rank]).read_bytes()
            )
            for rank in range(ranks)
        }
        manifest = store.read_manifest(step) | {"ranks": ranks}
        store.Store(Path(target)).commit(partial, manifest, sums)
    comm.barrier()


def case_at_another_rank_count_what_differs_is_refused_by_name():
    def make(offset):
        model = ddp.DistributedDataParallel(nn.BatchNorm1d(1))
        model(torch.randn(4, 1) + comm.rank)
        loader = ddp.DataLoader(Drawn(), batch_size=3)
        next(iter(loader))
        return {"model": model, "loader": loader, "reader": Reader(offset + comm.rank)}

    with ddp.Checkpoints(make(10), folder="two") as checkpoints:
        checkpoints.step()
    for ranks, named in ((3, "its own reader/offset, which"), (1, "its own reader, which")):
        copy_with_ranks("two", folder := f"as {ranks}", ranks)
        with pytest.raises(ddp.UsageError, match=f"is of {ranks} rank.*{named}"):
            ddp.Checkpoints(make(0), folder=folder).__enter__()
        with ddp.Checkpoints(objects := make(0), folder=folder, from_rank_0=["reader"]):
            assert objects["reader"].offset == 10
            first, second = comm.allgather(next(iter(objects["loader"])).data[0])
            assert not torch.isclose(first, second).any()
        del objects["reader"]
        with ddp.Checkpoints(objects, folder=folder) as checkpoints:
            assert checkpoints.steps == 1


class Drawn(torch.utils.data.Dataset):
    def __init__(self):
        self.first, self.second = np.random.default_rng(0), None
        self.steps = [random.Random(1).random, {"legacy": np.random.RandomState(2)}]

    def __len__(self):
        return 8

    def __getitem__(self, _):
        self.second = self.second or torch.Generator().manual_seed(3)
        drawn = self.first.random(), torch.rand((), generator=self.second).item()
        return torch.tensor([*drawn, self.steps[0](), self.steps[1]["legacy"].rand()])


class DrawnStream(torch.utils.data.IterableDataset):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        return (self.generator.random(4) for _ in range(8))


class CountingStream(torch.utils.data.IterableDataset):
    def __init__(self, counts_first=True):
        self.passes, self.counts_first = 0, counts_first

    def __iter__(self):
        self.passes += self.counts_first
        yield from np.random.default_rng(self.passes).random((8, 4))
        self.passes += not self.counts_first


def case_a_datasets_own_generators_go_on_where_they_were():
    def read(kind, workers, folder, stop=None):
        loader, found = ddp.DataLoader(kind(), batch_size=4, num_workers=workers), []
        with ddp.Checkpoints({"loader": loader}, folder=folder) as checkpoints:
            for _ in loader.epochs(3):
                for batch in loader:
                    found.append(batch.data)
                    checkpoints.step()
                    if batch.step == stop:
                        checkpoints.save()
                        wait_for(lambda: os.path.exists(f"{folder}/step-{stop:08}"))
                        raise Interrupted
        return torch.cat(found)

    kinds = [*itertools.product((Drawn, DrawnStream), (0, 1))]
    kinds += (CountingStream, 0), (lambda: CountingStream(counts_first=False), 0)
    for (kind, workers), stop in itertools.product(kinds, (3, 4)):
        name = f"{kind.__name__}-{workers}-{stop}"
        whole = read(kind, workers, f"{name}-whole")
        assert len(whole.unique()) == whole.numel()  # no epoch repeats another
        with pytest.raises(Interrupted):
            read(kind, workers, name, stop)
        assert torch.equal(read(kind, workers, name), whole[2 * stop :]), name


def case_only_the_same_command_finds_the_default_folder_again():
    def resumed_at(*arguments, **variables):
        variables["DDP_ONE_OFF_RUN_DIR"] = os.environ["DDP_RUN_DIR"]
        run_dir = mock.patch.object(current_session(), "run_dir", Path(f"runs/{next(launches)}"))
        command = mock.patch.object(sys, "argv", list(arguments))
        with run_dir, command, mock.patch.dict(os.environ, variables), ddp.Checkpoints({}) as saved:
            saved.step()
        return saved.steps - 1

    launches = itertools.count()
    assert [resumed_at("a.py"), resumed_at("./a.py"), resumed_at("b.py")] == [0, 1, 0]
    assert [resumed_at("a.py", "--lr=1"), resumed_at("a.py", SLURM_ARRAY_TASK_ID="1")] == [0, 0]


def case_stored_checkpoints_of_each_format_give_each_rank_its_own():
    for number in (1, 2):
        if comm.rank == 0:
            shutil.copytree(SAMPLES / f"format-{number}/elastic", f"elastic-{number}")
        comm.barrier()
        run_dir = mock.patch.object(current_session(), "run_dir", Path(f"elastic-{number}"))
        first_call = mock.patch.object(running, "_calls", itertools.count(1))
        with run_dir, first_call, mock.patch.dict(os.environ, DDP_RUN_ID="1", DDP_BACKUP="off"):
            assert small_commit.run() == ["resumed", [comm.rank], 1 + comm.rank, 3]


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
