"""The Horovod layer behaves as Horovod's documentation says."""

import copy
import random
import socket
import time

import pytest
import torch
from torch import nn

import ddp
import ddp.horovod as hvd
from cases import run_cases

with pytest.raises(ValueError, match=r"hvd\.init"):
    hvd.rank()
hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
TOTAL = sum(range(SIZE))


def mine(*shape):
    return torch.full(shape, float(RANK))


def case_queries():
    assert sorted(hvd.allgather_object(RANK)) == list(range(SIZE))
    hosts = hvd.allgather_object(socket.gethostname())
    places = [hosts[:rank].count(host) for rank, host in enumerate(hosts)]
    assert (hvd.local_rank(), hvd.local_size()) == (places[RANK], hosts.count(hosts[RANK]))
    assert hvd.cross_rank() == places[:RANK].count(places[RANK])
    assert hvd.cross_size() == places.count(places[RANK])
    assert hvd.mpi_built() and not (hvd.nccl_built() or hvd.gloo_built() or hvd.rocm_built())
    assert hvd.broadcast_object({"from": RANK}, root_rank=1) == {"from": 1}


def case_allreduce():
    t = mine(50_000)
    assert hvd.allreduce(t).eq(TOTAL / SIZE).all() and t.eq(RANK).all()
    assert hvd.allreduce(t, False).eq(TOTAL).all()
    assert hvd.allreduce(t, op=hvd.Max, prescale_factor=2, postscale_factor=3)[0] == 6 * (SIZE - 1)
    halved = hvd.allreduce(t + 1e-5, op=hvd.Max, compression=hvd.Compression.fp16)
    assert (halved.dtype, halved[0]) == (torch.float32, SIZE - 1)
    assert hvd.allreduce(torch.tensor(RANK * 3 + (RANK == 0))) == (3 * TOTAL + 1) // SIZE
    assert hvd.allreduce_(t, op=hvd.Sum, name="t") is t and t.eq(TOTAL).all()


def case_allgather_broadcast_and_alltoall():
    assert hvd.allgather(mine(RANK, 2))[:, 1].tolist() == [r for r in range(SIZE) for _ in range(r)]
    assert hvd.broadcast(t := mine(2), 1).eq(1).all() and t.eq(RANK).all()
    assert hvd.broadcast_(t, root_rank=1) is t and t.eq(1).all()
    assert hvd.alltoall(torch.arange(SIZE) + 10 * RANK).tolist() == [
        10 * r + RANK for r in range(SIZE)
    ]
    got, splits = hvd.alltoall(mine(TOTAL, 2), splits=torch.arange(SIZE))
    assert splits.tolist() == [RANK] * SIZE
    assert got[:, 0].tolist() == [r for r in range(SIZE) for _ in range(RANK)]


def case_gradients_of_collectives():
    def gradient(call, x, weights):
        return torch.autograd.grad((call(x.requires_grad_()) * weights).sum(), x)[0]

    assert gradient(hvd.allreduce, mine(2), RANK).eq(TOTAL / SIZE).all()
    assert gradient(lambda x: hvd.allreduce(x, op=hvd.Sum), mine(2), RANK).eq(TOTAL).all()
    assert (
        gradient(lambda x: hvd.broadcast(x, 1), mine(2), RANK).eq((RANK == 1) * TOTAL / SIZE).all()
    )
    places = torch.arange(float(TOTAL))
    expected = places.split(list(range(SIZE)))[RANK] * TOTAL / SIZE
    torch.testing.assert_close(gradient(hvd.allgather, mine(RANK), places * RANK), expected)
    assert gradient(hvd.alltoall, mine(SIZE), RANK).tolist() == list(range(SIZE))


def case_named_calls_in_any_order():
    chance = random.Random(RANK)
    calls = {
        **{
            f"sum {n}": lambda name, n=n: hvd.allreduce_async(mine(n) + n, False, name)
            for n in range(5)
        },
        "gather": lambda name: hvd.allgather_async(mine(1), name),
        "broadcast": lambda name: hvd.broadcast_async_(mine(1), 1, name),
        "alltoall": lambda name: hvd.alltoall_async(mine(SIZE), name=name),
    }
    for _ in range(20):
        handles = {}
        for name in chance.sample(list(calls), len(calls)):
            handles[name] = calls[name](name)
            time.sleep(chance.choice([0, 0, 0.002]))
        names = chance.sample(list(calls), len(calls))
        while not hvd.poll(handles[names[0]]):
            time.sleep(0.0005)
        got = {name: hvd.synchronize(handles[name]).tolist() for name in names}
        assert got["gather"] == got["alltoall"] == list(range(SIZE)) and got["broadcast"] == [1]
        assert all(got[f"sum {n}"] == [TOTAL + SIZE * n] * n for n in range(5))


def case_a_rank_that_only_polls_is_answered():
    def polled(name):
        handle = hvd.allreduce_async(mine(1), False, name)
        while not hvd.poll(handle):
            time.sleep(0.001)
        return hvd.synchronize(handle)

    def later(name):
        time.sleep(0.02)
        return hvd.allreduce_async(mine(1), False, name)

    totals = map(polled, "abc") if RANK else map(hvd.synchronize, list(map(later, "cba")))
    assert list(totals) == [TOTAL] * 3
    if RANK:
        assert polled("d") == TOTAL
    else:
        time.sleep(0.02)
    hvd.join()


def case_disagreements_are_caught():
    for call, words in (
        (lambda: hvd.allreduce(mine(2 + (RANK == 1)), name="x"), r"rank 1 called .*\[3\]"),
        (lambda: hvd.allreduce(mine(2), name="xy"[RANK == 1]), 'rank 1 waited for allreduce "y"'),
        (lambda: hvd.allgather(mine(2, 1 + (RANK == 1))), "rank 1 called"),
    ):
        with pytest.raises(ddp.MismatchError, match=words) as info:
            call()
        assert info.value.culprits == (1,)


def case_what_is_lacking_is_named():
    for call, words in (
        (lambda: hvd.elastic, "hvd.elastic"),
        (lambda: hvd.allreduce(mine(1), op=hvd.Adasum), "Adasum"),
        (lambda: hvd.allreduce(mine(1), process_set=object()), "process sets"),
        (lambda: hvd.alltoall(mine(SIZE + 1)), "evenly"),
        (lambda: hvd.synchronize(10**6), "unknown"),
    ):
        with pytest.raises(ddp.UsageError, match=words):
            call()
    assert not hasattr(hvd, "reducescatter")


def twins(kind=torch.optim.Adam, **options):
    """Each rank starts from its own weights and rate."""
    torch.manual_seed(0)
    plain = nn.ModuleList([nn.Linear(6, 900), nn.Linear(900, 700), nn.Linear(700, 2)]).double()
    model = copy.deepcopy(plain)
    nn.init.constant_(model[0].bias, RANK) if RANK else None
    optimizer = kind(model.parameters(), lr=0.01 + RANK)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    assert isinstance(optimizer, kind)
    return plain, kind(plain.parameters(), lr=0.01), model, optimizer


def loss_of(layers, x, depth=3):
    for layer in layers[:depth]:
        x = layer(x).tanh()
    return x.square().mean()


def batches():
    return torch.randn(SIZE, 3, 6, dtype=torch.float64)


def assert_same(plain, model, tolerance=1e-9):
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=tolerance)


def case_training_equals_one_process():
    for passes, op in ((1, hvd.Average), (2, hvd.Sum)):
        plain, reference, model, optimizer = twins(
            torch.optim.SGD, backward_passes_per_step=passes, op=op
        )
        for step in range(3):
            for x in (batches() for _ in range(passes)):
                (loss_of(plain, x) * (SIZE if op == hvd.Sum else 1)).backward()
                loss_of(model, x[RANK]).backward()
            for each in (reference, optimizer):
                each.step()
                each.zero_grad(set_to_none=bool(step))
        assert_same(plain, model)


def case_compressed_training_is_close():
    plain, reference, model, optimizer = twins(torch.optim.SGD, compression=hvd.Compression.fp16)
    loss_of(plain, x := batches()).backward()
    optimizer.step(lambda: loss_of(model, x[RANK]).backward())
    reference.step()
    assert_same(plain, model, 1e-5)


def case_a_missing_gradient_counts_as_zero():
    plain, reference, model, optimizer = twins()
    x = batches()
    (sum(loss_of(plain, x[rank], rank % 3) for rank in range(SIZE)) / SIZE).backward()
    if RANK % 3:
        loss_of(model, x[RANK], RANK % 3).backward()
    hvd.allreduce(mine(1), name="between backward and step")
    reference.step()
    optimizer.step()
    assert model[2].weight.grad.eq(0).all()
    assert_same(plain, model, 1e-7)


def case_clipping_after_synchronize():
    plain, reference, model, optimizer = twins(torch.optim.SGD)
    loss_of(plain, x := batches()).backward()
    loss_of(model, x[RANK]).backward()
    optimizer.synchronize()
    for each in (plain, model):
        nn.utils.clip_grad_norm_(each.parameters(), 0.001)
    reference.step()
    with optimizer.skip_synchronize():
        optimizer.step()
    assert_same(plain, model, 1e-12)


def case_calls_out_of_order_are_refused():
    _, _, model, optimizer = twins()
    loss_of(model, batches()).backward()
    with pytest.raises(AssertionError, match="zero_grad"):
        optimizer.zero_grad()
    nn.utils.clip_grad_norm_(model.parameters(), 0.001)
    with pytest.raises(ddp.UsageError, match="before you clip"):
        optimizer.step()
    loss_of(model, batches()).backward()
    with pytest.raises(AssertionError, match="backward_passes_per_step"):
        loss_of(model, batches()).backward()
    with pytest.raises(ddp.UsageError, match="changed while"):
        optimizer.synchronize()
    with pytest.raises(ValueError, match="lacks some"):
        hvd.DistributedOptimizer(torch.optim.SGD(model.parameters()), model[0].named_parameters())


def case_sparse_gradients_and_a_group_added_later():
    table, extra = nn.Embedding(SIZE, 1, sparse=True), nn.Parameter(torch.zeros(()))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(table.parameters(), lr=1))
    optimizer.add_param_group({"params": [extra]})
    (table(torch.tensor([RANK])).mul(1).sum() + extra * RANK).backward()
    optimizer.step()
    assert table.weight.grad.is_sparse
    torch.testing.assert_close(table.weight.grad.to_dense(), torch.full([SIZE, 1], 1 / SIZE))
    assert extra == -TOTAL / SIZE


def case_join():
    plain, _, model, optimizer = twins(torch.optim.SGD)
    x = batches()
    for step in range(RANK):  # rank 0 has no data, and the last rank has most
        optimizer.zero_grad()
        loss_of(model, x[RANK]).backward()
        optimizer.synchronize()
        plain.zero_grad()
        (sum(loss_of(plain, x[rank]) for rank in range(step + 1, SIZE)) / SIZE).backward()
        torch.testing.assert_close(model[1].weight.grad, plain[1].weight.grad)
        assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == SIZE - 1 - step
    if RANK == SIZE - 1:
        with pytest.raises(ddp.UsageError, match=r"called hvd\.join"):
            hvd.allgather(mine(1))
    assert hvd.join() == SIZE - 1
    assert hvd.allreduce(mine(1), op=hvd.Sum) == TOTAL
    hvd.barrier()


if __name__ == "__main__":
    run_cases(globals())
