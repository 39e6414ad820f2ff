"""SyncBatchNorm and join: ranks with unlike amounts of data still equal one process."""

import copy
import itertools
import random

import pytest
import torch
from torch import nn

import ddp
from cases import run_cases
from twins import assert_close, assert_same_gradients, assert_same_weights, comm, mlp, wrap


def normalised(**options):
    layers = nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3, **options), nn.Tanh(), nn.Conv1d(3, 1, 1)
    return nn.Sequential(*layers).double()


def synced(plain):
    return wrap(ddp.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)))


def volumes(count):
    return 5 + torch.randn(count, 2, 4, dtype=torch.float64)


def assert_same_buffers(plain, wrapped):
    for (name, expected), actual in zip(plain.named_buffers(), wrapped.buffers(), strict=True):
        assert_close(actual.double(), expected.double(), name)


def case_batch_norm_with_unequal_and_empty_batches():
    for options in ({}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}):
        plain = normalised(**options)
        wrapped = synced(plain)
        for counts in ([3, 1, 2], [0, 1, 0], [4, 0, 0]):
            parts = list(map(volumes, counts))
            plain(torch.cat(parts)).square().sum().backward()
            (wrapped(parts[comm.rank]).square().sum() * comm.size).backward()
            assert_same_gradients(plain, wrapped, 1e-8)
            assert_same_buffers(plain, wrapped)
        if comm.rank == 1:  # evaluating makes no collective
            assert_close(wrapped.eval()(parts[0]), plain.eval()(parts[0]), "output")


def case_batch_norm_under_a_gradient_penalty():
    def penalty(model, x):
        (slopes,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return slopes.square().sum()

    plain, parts = normalised(), list(map(volumes, [2, 0, 3]))
    wrapped = synced(plain)
    penalty(plain, torch.cat(parts)).backward()
    (penalty(wrapped, parts[comm.rank]) * comm.size).backward()
    assert_same_gradients(plain, wrapped, 1e-8)


def case_batch_norm_keeps_its_precision_and_dtype():
    parts = [1000 + torch.randn(n, 3, 2, 2) for n in (5, 2, 1)]
    expected = nn.BatchNorm2d(3).double()(torch.cat(parts).double()).split([5, 2, 1])[comm.rank]
    # Float32 rounds a mean of 1,000 by 6e-5, and a mean of the squares by 0.06, which must fail.
    assert_close(ddp.SyncBatchNorm(3)(parts[comm.rank]), expected.float(), "output", 1e-3)
    assert ddp.SyncBatchNorm(3)(parts[comm.rank].bfloat16()).dtype == torch.bfloat16


def case_batch_norm_of_no_sample_or_one():
    layer = ddp.SyncBatchNorm(3)
    assert layer(torch.ones(0, 3)).shape == (0, 3)
    assert layer.running_var.eq(1).all()
    with pytest.raises(ddp.UsageError, match="one value for each channel"):
        layer(torch.ones(int(comm.rank == 2), 3))


def train_unevenly(plain, wrapped, optimizer, lengths, by_all=True, sample=None):
    """Two epochs, so that stale optimizer or scheduler state would show."""
    sample = sample or (lambda: torch.randn(3, 6, dtype=torch.float64))
    reference = torch.optim.Adam(plain.parameters(), eps=0.1)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.8) for o in (reference, optimizer)]

    def update(model, loss, scheduler):
        scheduler.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scheduler.optimizer.step()
        scheduler.step()

    for counts in (lengths, lengths[::-1]):
        batches = [[sample() for _ in range(count)] for count in counts]
        for row in itertools.zip_longest(*batches):
            present = [x for x in row if x is not None]
            loss = plain(torch.cat(present)).square().sum()
            update(plain, loss / (comm.size if by_all else len(present)), schedulers[0])
        with wrapped.join(schedulers[1], divide_by_initial_world_size=by_all):
            for x in batches[comm.rank]:
                update(wrapped, wrapped(x).square().sum(), schedulers[1])
        assert_same_weights(plain, wrapped, 1e-7)


def case_join_with_a_plain_optimizer():
    for lengths, by_all in itertools.product(([0, 4, 2], [3, 1, 3], [2, 2, 2]), (True, False)):
        plain = mlp().double()
        wrapped = wrap(plain)
        optimizer = torch.optim.Adam(wrapped.parameters(), eps=0.1)
        train_unevenly(plain, wrapped, optimizer, lengths, by_all)


def case_join_with_a_sharded_optimizer():
    for share in (False, True):
        plain = mlp(6, 40, 2).double()
        wrapped = wrap(plain)
        optimizer = ddp.ShardedOptimizer(wrapped, torch.optim.Adam, share, eps=0.1)
        train_unevenly(plain, wrapped, optimizer, [0, 4, 2])


def case_join_with_batch_norm():
    plain = normalised()
    wrapped = synced(plain)
    optimizer = torch.optim.Adam(wrapped.parameters(), eps=0.1)
    train_unevenly(plain, wrapped, optimizer, [1, 0, 3], sample=lambda: volumes(2))
    assert_same_buffers(plain, wrapped)


def case_join_covers_a_second_model():
    first, second = wrap(mlp(6, 6)), wrap(mlp(6, 2))
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.1, momentum=0.9)
    before = copy.deepcopy(second.module)
    with first.join():
        for _ in range(comm.rank):
            optimizer.zero_grad()
            second(first(torch.ones(1, 6))).sum().backward()
            optimizer.step()
    for old, new in zip(before.parameters(), second.parameters(), strict=True):
        assert not torch.equal(old, new)
        assert comm.allgather(new).eq(new).all()
        assert (
            comm.allgather(momentum := optimizer.state[new]["momentum_buffer"]).eq(momentum).all()
        )


def case_a_collective_that_join_cannot_answer_is_a_mismatch():
    wrapped = wrap(mlp())
    with pytest.raises(ddp.MismatchError, match='"join"'), wrapped.join():
        if comm.rank:
            comm.allreduce(torch.ones(1), label="loss")


def seeded(case):
    random.seed(0)
    torch.manual_seed(0)
    case()


if __name__ == "__main__":
    run_cases(globals(), {"": seeded})
