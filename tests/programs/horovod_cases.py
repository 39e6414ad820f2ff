"""The Horovod layer behaves as Horovod's documentation says."""

import copy
import functools
import random
import socket
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import ddp
import ddp.horovod as hvd
from cases import run_cases
from ddp.horovod.compression import Compressor
from ddp.horovod.elastic import TorchState
from ddp.horovod.elastic.sampler import ElasticSampler
from ddp_watchdog.model.errors import DivergedError

with pytest.raises(ValueError, match=r"hvd\.init"):
    hvd.rank()
# The places of these ranks in their set are not their numbers.
PAIR = hvd.ProcessSet([2, 1])
assert PAIR.size() is PAIR.rank() is PAIR.included() is PAIR.process_set_id is None
WIDE = ddp.init().size > 2
hvd.init(process_sets=[PAIR] if WIDE else "dynamic")
RANK, SIZE = hvd.rank(), hvd.size()
TOTAL = sum(range(SIZE))
KEPT = []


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


def case_a_kept_gradient_holds_its_value():
    model, kept = nn.Linear(2, 1, bias=False), []
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1))
    for value in (1.0, -1.0, 3.0):
        model.weight.grad = None
        model(torch.full((2,), value * SIZE * RANK)).sum().backward()
        optimizer.step()
        kept.append(model.weight.grad)
    assert [grad[0, 0].item() for grad in kept] == pytest.approx([TOTAL, -TOTAL, 3 * TOTAL])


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
        (lambda: hvd.reducescatter(mine(4 + (RANK == 1))), r"rank 1 called .*\[5\]"),
        (lambda: hvd.grouped_allreduce([mine(1)] * (2 + (RANK == 1))), "rank 1 .*3 tensors"),
        (lambda: hvd.grouped_allreduce([mine(1), mine(2 + (RANK == 1))]), "tensor 1: "),
        (lambda: hvd.add_process_set([int(RANK == 1)]), "rank 1 called add_process_set"),
    ):
        with pytest.raises(ddp.MismatchError, match=words) as info:
            call()
        assert info.value.culprits == (1,)


def case_what_is_lacking_is_named():
    for call, words in (
        (lambda: hvd.start_timeline, "hvd.start_timeline"),
        (lambda: hvd.init(comm=[0]), r"init\(comm\)"),
        (lambda: hvd.init(process_sets=PAIR), "list of hvd.ProcessSet"),
        (lambda: hvd.allreduce(mine(1).long(), op=hvd.Adasum), "Adasum cannot combine int64"),
        (lambda: hvd.reducescatter(mine(3), op=hvd.Adasum), "reducescatter with Adasum"),
        (lambda: hvd.reducescatter(mine()), "no dimensions"),
        (lambda: hvd.grouped_allreduce(mine(2)), "list of tensors"),
        (lambda: hvd.grouped_allgather([]), "empty list"),
        (lambda: hvd.allreduce(mine(1), compression="fp16"), "hvd.Compression.fp16"),
        (lambda: hvd.allreduce(mine(1), compression=hvd.Compressor), "does not define compress"),
        (lambda: hvd.allreduce(mine(1), process_set=[0]), "Give a hvd.ProcessSet"),
        (lambda: hvd.barrier(hvd.ProcessSet([0])), "never added"),
        (lambda: hvd.add_process_set([0, SIZE]), "each once"),
        (lambda: hvd.add_process_set([0, 0]), "each once"),
        (lambda: hvd.add_process_set([1, 2]), "already"),
        (lambda: hvd.elastic.run(print)({}), "must be the state"),
        (lambda: hvd.elastic.State().commit(), "does not define save"),
        (lambda: TorchState(sync=1), "another name"),
        (lambda: hvd.alltoall(mine(SIZE + 1)), "evenly"),
        (lambda: hvd.synchronize(10**6), "unknown"),
    ):
        with pytest.raises(ddp.UsageError, match=words):
            call()
    assert not hasattr(hvd, "start_timeline")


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
    """For float64, which rounds by 1e-16, whereas a pass through float32 would leave 6e-8."""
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
    assert_same(plain, model, 1e-12)  # the clipped step is a thousandth of the usual one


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


def gradients_of(call, tensors, weight):
    tensors = [tensor.requires_grad_() for tensor in tensors]
    return torch.autograd.grad(sum((out * weight).sum() for out in call(tensors)), tensors)


def case_grouped_allreduce():
    def group():
        return [mine(2, 3).t(), mine().double(), mine(0), mine(30_000) + 1, (mine(2) + 100).char()]

    means = [TOTAL / SIZE] * 3 + [TOTAL / SIZE + 1, TOTAL // SIZE + 100]
    wanted = [torch.full_like(t, mean) for t, mean in zip(group(), means, strict=True)]
    torch.testing.assert_close(hvd.grouped_allreduce(given := group()), wanted)
    torch.testing.assert_close(hvd.synchronize(hvd.grouped_allreduce_async(given)), wanted)
    torch.testing.assert_close(given, group())
    assert hvd.grouped_allreduce_(given, name="group")[0] is given[0]
    torch.testing.assert_close(given, wanted)
    given = [mine(1), mine(2)]
    hvd.synchronize(hvd.grouped_allreduce_async_(given, None, None, hvd.Sum, 2, 3))
    assert torch.cat(given).eq(6 * TOTAL).all()
    gradients = gradients_of(hvd.grouped_allreduce, [mine(1), mine(2)], RANK)
    assert torch.cat(gradients).eq(TOTAL / SIZE).all()
    floats, _ = hvd.grouped_allreduce([x := mine(1).requires_grad_(), mine(1).long()], op=hvd.Sum)
    assert torch.autograd.grad(floats, x)[0] == SIZE


def case_grouped_allgather():
    rows, numbers = hvd.synchronize(hvd.grouped_allgather_async([mine(RANK, 2), mine().long()]))
    assert rows[:, 0].tolist() == [r for r in range(SIZE) for _ in range(r)]
    assert numbers.tolist() == list(range(SIZE))
    gradients = gradients_of(hvd.grouped_allgather, [mine(RANK, 2), mine()], RANK)
    torch.testing.assert_close(gradients, [torch.full(s, TOTAL / SIZE) for s in ([RANK, 2], [])])


def case_reducescatter():
    for count in (0, 1, SIZE, 2 * SIZE - 1):
        rows = torch.arange(2.0 * count).view(count, 2)
        counts = [count // SIZE + (rank < count % SIZE) for rank in range(SIZE)]
        part = rows.split(counts)[RANK]
        torch.testing.assert_close(hvd.reducescatter(rows + RANK), part + TOTAL / SIZE)
        handle = hvd.reducescatter_async(rows, op=hvd.Sum, prescale_factor=2, postscale_factor=3)
        torch.testing.assert_close(hvd.synchronize(handle), 6 * SIZE * part)
        group = [rows, (rows + 100 + RANK).char()]
        wanted = [part, (part + 100 + TOTAL // SIZE).char()]
        torch.testing.assert_close(hvd.grouped_reducescatter(group), wanted)
        torch.testing.assert_close(hvd.synchronize(hvd.grouped_reducescatter_async(group)), wanted)
    owners = torch.arange(float(SIZE)).repeat_interleave(torch.tensor(counts))
    for op, factor in ((hvd.Average, 1), (hvd.Sum, SIZE)):  # as in Horovod's tests
        call = functools.partial(hvd.grouped_reducescatter, op=op)
        torch.testing.assert_close(gradients_of(call, [mine(count)], RANK)[0], factor * owners)


def adasum(vectors):
    """The paper's formula, on whole vectors and by recursion."""
    if len(vectors) == 1:
        return vectors[0]
    half = 1 << (len(vectors) - 1).bit_length() - 1
    a, b = adasum(vectors[:half]), adasum(vectors[half:])
    dot = float((a * b).sum())
    return sum((1 - dot / (2 * float(v.norm()) ** 2)) * v for v in (a, b) if v.any()) + 0 * a


def case_adasum():
    torch.manual_seed(0)
    everyones = [torch.randn(SIZE, *shape).double() + 1 for shape in ([7, 5], [1], [], [20_000])]
    everyones[0][1] = 0
    everyones[1] *= 1e-20
    got = hvd.grouped_allreduce([each[RANK] for each in everyones], op=hvd.Adasum)
    torch.testing.assert_close(got, list(map(adasum, everyones)), rtol=1e-9, atol=0)
    assert hvd.allreduce(torch.eye(SIZE)[RANK], op=hvd.Adasum).eq(1).all()  # orthogonal: the sum
    assert hvd.allreduce_(torch.full([3], 300.0).half(), op=hvd.Adasum).eq(300).all()  # the mean


def small_model():
    torch.manual_seed(0)
    return nn.ModuleList([nn.Linear(6, 5), nn.Linear(5, 4), nn.Linear(4, 2)]).double()


def train(model, optimizer, steps=9):
    """Long enough for three replica checks. Returns every rank's batches."""
    torch.manual_seed(1)
    for x in (everyones := [batches() for _ in range(steps)]):
        optimizer.zero_grad()
        loss_of(model, x[RANK]).backward()
        optimizer.step()
    return everyones


def distributed(model, kind=torch.optim.SGD, **options):
    return hvd.DistributedOptimizer(kind(model.parameters(), lr=0.1), **options)


def case_adasum_combines_each_ranks_update():
    model, copies = small_model(), [small_model() for _ in range(SIZE)]
    optimizer = distributed(model, torch.optim.Adam, op=hvd.Adasum)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    alone = [torch.optim.Adam(each.parameters(), lr=0.1) for each in copies]
    for x in train(model, optimizer):
        starts = [p.detach().clone() for p in copies[0].parameters()]
        for rank, each in enumerate(copies):
            each.zero_grad()
            loss_of(each, x[rank]).backward()
            alone[rank].step()
        for start, *weights in zip(starts, *(each.parameters() for each in copies), strict=True):
            combined = start + adasum([weight.detach() - start for weight in weights])
            for weight in weights:
                weight.data.copy_(combined)
    assert_same(copies[0], model)


def case_adasum_replicas_are_checked():
    model = small_model()
    model[0].bias.data += RANK == 1
    with pytest.raises(DivergedError, match="broadcast_parameters") as info:
        train(model, distributed(model, op=hvd.Adasum, compression=hvd.Compression.fp16))
    assert info.value.culprits == (1,)


class Quantized(Compressor):
    """Each rank has a scale of its own, so their weights drift apart."""

    @staticmethod
    def compress(tensor):
        scale = tensor.abs().max() / 127
        return (tensor / scale).round().char().flatten(), (scale, tensor.shape)

    @staticmethod
    def decompress(tensor, ctx):
        return tensor.view(ctx[1]) * ctx[0]


def case_a_compressor_of_your_own():
    model, copies = small_model(), [small_model() for _ in range(SIZE)]
    for x in train(model, distributed(model, compression=Quantized)):
        for rank, each in enumerate(copies):
            each.zero_grad()
            loss_of(each, x[rank]).backward()
        for weights in zip(*(each.parameters() for each in copies), strict=True):
            small, contexts = zip(*(Quantized.compress(w.grad) for w in weights), strict=True)
            mean = torch.stack(small).sum(0) // SIZE
            for weight, context in zip(weights, contexts, strict=True):
                weight.data -= 0.1 * Quantized.decompress(mean, context)
    assert_same(copies[RANK], model)

    class Flattened(hvd.Compression.none):
        compress = staticmethod(lambda tensor: (tensor.flatten(), None))

    with pytest.raises(ddp.UsageError, match=r"decompress returned \[30\] for parameter 0"):
        train(model, distributed(model, compression=Flattened))


def case_collectives_in_a_process_set():
    everyone = hvd.global_process_set
    assert (everyone.process_set_id, everyone.ranks) == (0, list(range(SIZE)))
    assert (everyone.rank(), everyone.size(), everyone.included()) == (RANK, SIZE, True)
    assert (PAIR.process_set_id, PAIR.ranks, PAIR.size()) == (1, [1, 2], 2)
    inside = {"process_set": PAIR}
    if RANK not in (1, 2):
        assert PAIR.included() is False
        with pytest.raises(ValueError, match=f"Rank {RANK} is not in"):
            hvd.allreduce(mine(1), **inside)
        return
    assert PAIR.included() and PAIR.rank() == RANK - 1
    assert hvd.allreduce(mine(50_000), **inside).eq(1.5).all()
    assert hvd.allreduce(torch.eye(2)[RANK - 1], op=hvd.Adasum, **inside).eq(1).all()
    assert hvd.allgather(mine(RANK), **inside).tolist() == [1, 2, 2]
    assert hvd.broadcast(mine(1), 2, **inside) == 2
    assert hvd.alltoall(mine(2), **inside).tolist() == [1, 2]
    assert hvd.reducescatter(mine(3), **inside).tolist() == [1.5] * (3 - RANK)
    assert hvd.broadcast_object(RANK, 1, **inside) == 1
    assert hvd.allgather_object(RANK, **inside) == [1, 2]
    hvd.barrier(**inside)
    for call, wanted in (
        (hvd.allreduce, [1.5, 1.5]),
        (hvd.allgather, [1.5, 1.5]),
        (hvd.alltoall, [1, 2]),
        (hvd.reducescatter, [1, 2]),
        (functools.partial(hvd.broadcast, root_rank=2), [1.5 * (RANK == 2)] * 2),
    ):
        (call(x := mine(2).requires_grad_(), **inside) * RANK).sum().backward()
        assert x.grad.tolist() == wanted
    with pytest.raises(ValueError, match=r"one of \[1, 2\]"):
        hvd.broadcast(mine(1), 0, **inside)
    for call in (
        lambda: hvd.allreduce(mine(RANK), **inside),
        lambda: hvd.allreduce(mine(1), name=str(RANK), **inside),
        lambda: distributed(nn.Linear(1, RANK), **inside),
    ):
        with pytest.raises(ddp.MismatchError, match="rank 2") as info:
            call()
        assert info.value.culprits == (1, 2)


def case_sets_that_overlap_come_and_go():
    for _ in range(3):
        sets = [PAIR, hvd.global_process_set, *map(hvd.add_process_set, ([0, 1], [0, 2], [0]))]
        assert [each.process_set_id for each in sets] == [1, 0, 2, 3, 4]
        own = [each for each in sets if each.included()]
        own = own[:: -1 if RANK == 1 else 1]
        handles = [hvd.allreduce_async(mine(1), False, "x", process_set=each) for each in own]
        assert list(map(hvd.synchronize, handles)) == [sum(each.ranks) for each in own]
        optimizer = distributed(small_model(), process_set=sets[2])
        assert all(map(hvd.remove_process_set, sets[2:]))
    assert not hvd.remove_process_set(sets[2]) and not hvd.remove_process_set(sets[1])
    with pytest.raises(ValueError, match="has been removed"):
        hvd.barrier(sets[2])
    if RANK < 2:
        with pytest.raises(ddp.UsageError, match="has been removed"):
            optimizer.step()


def case_training_in_a_process_set_after_training_together():
    plain, model = small_model(), small_model()
    together = distributed(model)
    steps = [(x, range(SIZE)) for x in train(model, together, 3)]
    apart = distributed(model, process_set=PAIR)  # outside the set, a rank trains alone
    steps += [(x, PAIR.ranks if PAIR.included() else [RANK]) for x in train(model, apart)]
    for x, ranks in steps:
        plain.zero_grad()
        loss_of(plain, x[list(ranks)]).backward()
        for weight in plain.parameters():
            weight.data -= 0.1 * weight.grad
    assert_same(plain, model)
    KEPT.append(together)  # for the check at the end of the job
    if PAIR.included():  # an optimizer that only some ranks make
        model = small_model()
        model[0].bias.data += RANK
        with pytest.raises(DivergedError, match="root_rank=1, process_set=") as info:
            train(model, distributed(model, process_set=PAIR))
        assert info.value.culprits == (1, 2)
    train(model := small_model(), distributed(model))


def case_a_state_is_synchronized_committed_and_restored():
    model = small_model()
    model[0].bias.data += RANK
    optimizer = distributed(model, torch.optim.Adam)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    state = TorchState(model, optimizer, scheduler=scheduler, epoch=RANK, losses=[])

    @hvd.elastic.run
    def run(state, steps):
        assert (state.epoch, state.model) == (0, model)
        assert_same(small_model(), model)
        train(model, optimizer, steps)
        state.epoch = 1
        state.commit()
        state.check_host_updates()
        ends = []
        for _ in range(3):
            train(model, optimizer, steps)
            scheduler.step()
            state.losses.append(1)
            state.epoch += 1
            ends.append(copy.deepcopy(model))
            assert (state.epoch, state.losses, scheduler.last_epoch) == (2, [1], 1)
            state.restore()
        return ends

    first, *others = run(state, steps=2)
    for other in others:
        assert_same(first, other, 0)


def case_the_sampler_goes_on_where_it_was():
    count = 7 * SIZE + 1
    sampler = ElasticSampler(range(count), seed=3)
    loader, state = DataLoader(range(count), 3, sampler=sampler), TorchState(sampler=sampler)
    first = list(sampler)
    sampler.set_epoch(1)
    whole = list(sampler)
    everyones = [index for share in hvd.allgather_object(whole) for index in share]
    assert whole != first and len(everyones) == 8 * SIZE and set(everyones) == set(range(count))
    seen = []
    for _ in range(4):
        sampler.set_epoch(1)
        for index, batch in enumerate(loader):
            assert batch.tolist() == sampler.get_indices(index, 3)
            sampler.record_batch(index, 3)
            if not index:
                seen += batch.tolist()
                state.commit()
        state.restore()
    assert seen == whole and len(sampler) == 0
    sampler.set_epoch(2)
    assert len(sampler) == 8


def case_join():
    """Last, since no replicas are compared after it."""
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
        floats, bytes_ = hvd.grouped_allreduce([torch.ones(2), torch.tensor(SIZE).char()])
        assert floats.eq((SIZE - 1 - step) / SIZE).all() and bytes_ == SIZE - 1 - step
        assert hvd.allreduce(torch.ones(2), op=hvd.Adasum).eq(1).all()
    if RANK == SIZE - 1:
        with pytest.raises(ddp.UsageError, match=r"called hvd\.join"):
            hvd.allgather(mine(1))
    assert hvd.join() == SIZE - 1
    assert hvd.allreduce(mine(1), op=hvd.Sum) == TOTAL
    hvd.barrier()


if __name__ == "__main__":
    run_cases(globals())
