"""Collectives and the public loader, on real ranks."""

import itertools
import random
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import ddp
from cases import run_cases
from ddp.comm.paths import choice, staging, transfers
from twins import assert_same_weights, comm, mlp, wrap

REDUCTIONS = {"sum": torch.sum, "prod": torch.prod, "min": torch.amin, "max": torch.amax}


def everyones(*shape):
    return torch.randint(0, 3, (comm.size, *shape), generator=torch.Generator().manual_seed(1))


def case_allreduce_of_every_dtype_and_op():
    dtypes = sorted(transfers.REDUCIBLE, key=str)
    # The larger size passes through the window.
    for count, (op, reduce) in itertools.product((70, 70_001), REDUCTIONS.items()):
        for dtype in (d for d in dtypes if op in ("sum", "prod") or not d.is_complex):
            values = everyones(count).to(dtype)
            mine = values[comm.rank].clone()
            assert comm.allreduce(mine, op=op, label=op) is mine
            expected = reduce(values.to(torch.complex128).real, 0).to(dtype)
            assert torch.equal(mine.view(torch.uint8), expected.view(torch.uint8)), (dtype, op)
    assert comm.allreduce(torch.tensor(float(comm.rank)), "mean") == (comm.size - 1) / 2


def case_large_allreduces_of_many_sizes_in_a_row():
    chance = random.Random(0)
    for count in [3_000_001, *(chance.randrange(2**power) for power in range(12, 22)), 2**20]:
        values = torch.arange(count, dtype=torch.float64)
        mean = comm.allreduce(values * comm.size * (comm.rank + 1), "mean")
        assert torch.equal(mean, values * sum(range(comm.size + 1)))
    library = choice.paths_of(comm._group).library
    assert library or staging._opened[comm._group], "only plain MPI was used"


def case_allreduce_gives_all_ranks_the_same_zero_and_the_same_nan():
    mine = torch.tensor([-0.0 if comm.rank % 2 else 0.0, torch.nan]).repeat(300_000)
    mine.view(torch.int32)[1::2] += comm.rank  # each rank has a NaN of its own
    for op in ("sum", "min", "max"):
        bits = comm.allgather(comm.allreduce(mine.clone(), op).view(torch.int32))
        assert bits.eq(bits[0]).all(), op


def case_a_large_mismatch_leaves_the_tensors_alone():
    for _ in range(2):
        ones = torch.ones(100_000 if comm.rank else 4)
        with pytest.raises(ddp.MismatchError, match="rank 0 called"):
            comm.allreduce(ones)
        assert ones.eq(1).all()
        assert comm.allreduce(torch.ones(100_000)).eq(comm.size).all()


def case_autograd_does_not_notice_an_allreduce():
    weights = torch.ones(100_000, requires_grad=True)
    loss = weights.square().sum()
    comm.allreduce(weights, "max")
    loss.backward()
    with torch.inference_mode():
        frozen = comm.allreduce(torch.ones(100_003, dtype=torch.bfloat16))
    assert comm.allreduce(frozen).eq(comm.size**2).all()


def case_layouts_may_differ_between_ranks():
    values = everyones(2, 3, 4, 5).float()
    mine = values[comm.rank].clone().requires_grad_()
    if comm.rank % 2:
        mine = mine.contiguous(memory_format=torch.channels_last)
    assert torch.equal(comm.allgather(mine), values)
    assert torch.equal(comm.allreduce(mine), values.sum(0))
    strided = values[comm.rank].clone()
    comm.broadcast(strided[..., ::2], root=comm.size - 1)
    assert torch.equal(strided[..., ::2], values[-1, ..., ::2])
    assert torch.equal(strided[..., 1::2], values[comm.rank, ..., 1::2])


def case_empty_tensors():
    assert comm.broadcast(comm.allreduce(torch.zeros(0, 2))).shape == (0, 2)
    assert comm.allgather(torch.zeros(0, 2)).shape == (comm.size, 0, 2)


def case_messages_sent_in_pieces():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transfers, "_PIECE_BYTES", 64)
        values = everyones(101).bfloat16()
        assert torch.equal(comm.allgather(values[comm.rank]), values)
        assert torch.equal(comm.broadcast(values[comm.rank].clone()), values[0])
        assert torch.equal(comm.allreduce(values[comm.rank].clone()), values.sum(0))


def case_the_argument_check_catches_every_disagreement():
    ones = torch.ones(4)
    for odd_call in (
        lambda: comm.allreduce(torch.ones(5)),
        lambda: comm.allreduce(ones.int()),
        lambda: comm.allreduce(ones, op="max"),
        lambda: comm.allreduce(ones, label="other"),
        lambda: comm.broadcast(ones),
        comm.barrier,
    ):
        with pytest.raises(ddp.MismatchError, match="rank 1 called") as info:
            odd_call() if comm.rank == 1 else comm.allreduce(ones)
        assert info.value.culprits == (1,)
    with pytest.raises(ddp.MismatchError, match="from rank 1"):
        comm.broadcast(ones, root=int(comm.rank == 1))
    assert torch.equal(comm.allreduce(ones), torch.full([4], comm.size))


def case_bad_arguments_are_named():
    for call, words in (
        (lambda: comm.allreduce(3.0), "float"),
        (lambda: comm.allreduce(torch.ones(1), op="average"), "mean"),
        (lambda: comm.allreduce(torch.tensor(1), op="mean"), "int64"),
        (lambda: comm.broadcast(torch.ones(1), root=99), "root=99"),
        (lambda: ddp.DataLoader([1], 0), "batch_size=0"),
        (lambda: ddp.DistributedDataParallel(nn.LazyLinear(3)), "lazy"),
    ):
        with pytest.raises(ddp.UsageError, match=words):
            call()


def global_batches(loader):
    """One epoch, with every rank's share put back together."""
    batches = []
    for batch in loader:
        padded = torch.full([batch.global_size], -1)
        padded[: batch.size] = batch.data
        batches.append([i for i in comm.allgather(padded).flatten().tolist() if i >= 0])
        weights = comm.allgather(torch.tensor(batch.weight, dtype=torch.float64))
        assert weights.mean().item() == pytest.approx(1)
    return batches


def case_each_epoch_has_every_sample_once_in_a_new_order():
    loader = ddp.DataLoader(range(29), 9)
    epochs = [global_batches(loader) for _ in range(2)]
    assert len(loader) == 4
    assert epochs[0] != epochs[1]
    for batches in epochs:
        assert list(map(len, batches)) == [9, 9, 9, 2]
        assert sorted(itertools.chain(*batches)) == list(range(29))
    assert [(batch.epoch, batch.step) for batch in loader] == [(3, step) for step in range(9, 13)]
    assert global_batches(ddp.DataLoader(range(29), 9, num_workers=2)) == epochs[0]
    assert global_batches(ddp.DataLoader(range(3), 2, shuffle=False)) == [[0, 1], [2]]


class SelfShuffling(IterableDataset):
    def __iter__(self):
        yield from random.sample(range(23), 23)


def case_a_stream_is_split():
    random.seed(comm.rank)
    epochs = [global_batches(ddp.DataLoader(SelfShuffling(), 7, num_workers=n)) for n in (0, 3)]
    assert epochs[0] == epochs[1]
    assert sorted(itertools.chain(*epochs[0])) == list(range(23))
    assert random.random() == random.Random(comm.rank).random()


class Sample(NamedTuple):
    features: dict
    name: str


def case_an_empty_share_keeps_its_structure():
    (batch,) = ddp.DataLoader([Sample({"x": torch.ones(3)}, "only")], 8)
    assert batch.data.features["x"].shape == (int(comm.rank == 0), 3)
    assert list(batch.data.name) == ["only"] * (comm.rank == 0)


def case_the_weighted_loss_equals_one_process():
    random.seed(0)
    torch.manual_seed(0)
    x, y, plain = torch.randn(11, 6), torch.randn(11, 2), mlp(6, 5, 2)
    wrapped = wrap(plain)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.5) for model in (plain, wrapped)]
    for batch in ddp.DataLoader(TensorDataset(x, y), 9, shuffle=False):
        rows = slice(9 * batch.step - 9, 9 * batch.step)
        nn.functional.mse_loss(plain(x[rows]), y[rows]).backward()
        (nn.functional.mse_loss(wrapped(batch.data[0]), batch.data[1]) * batch.weight).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        share = comm.rank / sum(range(comm.size))
        assert batch.weight_by(comm.rank) == pytest.approx(share * comm.size)
    assert_same_weights(plain, wrapped)


def case_a_rank_whose_loader_is_ahead_is_caught():
    loader = ddp.DataLoader(range(40), 8)
    if comm.rank == 0:
        next(iter(loader))
    comm.barrier()
    with pytest.raises(ddp.MismatchError, match="rank 0 called barrier at step 2"):
        for _ in loader:
            comm.barrier()


def case_a_skipped_batch_is_named_at_its_step():
    with pytest.raises(ddp.MismatchError, match=r"(?s)Rank 1 left step 2 without it.*comm\.any"):
        for batch in ddp.DataLoader(range(40), 8):
            if (comm.rank, batch.step) != (1, 2):
                comm.barrier()


def case_a_second_loader_is_checked_but_gives_no_step_to_reports():
    journal, optimizer = comm._group.journal, torch.optim.SGD(mlp(2, 2).parameters(), lr=0.1)
    for batch in ddp.DataLoader(range(16), 8):
        optimizer.step()
        for _ in ddp.DataLoader(range(400), 8):  # long enough for the compiled argument check
            assert journal.step == batch.step
            comm.allreduce(torch.ones(1))
    with pytest.raises(ddp.MismatchError, match="Rank 1 left step 30"):
        for batch in ddp.DataLoader(range(400), 8):
            assert journal.step is None
            if (comm.rank, batch.step) != (1, 30):
                comm.allreduce(torch.ones(1))


def case_a_loader_of_one_rank_alone_is_no_mismatch():
    held = iter(ddp.DataLoader(range(40), 8))
    if comm.rank == 0:
        next(held)
    assert comm.allreduce(torch.ones(1)) == comm.size


class Communicating:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            comm.barrier()
        return index


def case_a_worker_cannot_communicate():
    with pytest.raises(ddp.UsageError, match="forked process"):
        list(ddp.DataLoader(Communicating(), 8, num_workers=1))


if __name__ == "__main__":
    run_cases(globals())
