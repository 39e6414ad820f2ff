"""torch.distributed's calls on our backend give what they give on Gloo."""

import itertools
import os
import random
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

import ddp
from cases import run_cases

ddp.torch_backend.init_process_group()
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
GLOO, RANK, SIZE = dist.new_group(backend="gloo"), dist.get_rank(), dist.get_world_size()
NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE
REDUCED = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32]
REDUCED += [torch.int8, torch.uint8]
ONLY_MOVED = [torch.bool, torch.int16, torch.complex64, torch.float8_e5m2, torch.uint16]


class Inputs:
    """Equal seeds give equal tensors. Ours are scattered in memory, in ways that differ by rank."""

    def __init__(self, seed, dtype, scattered):
        self.common, self.dtype, self.scattered = random.Random(seed), dtype, scattered
        self.own = torch.Generator().manual_seed(seed * SIZE + RANK)
        self.shape = self.common.choice([(), (0, 2), (5,), (2, 3), (2, 3, 4), (130, 301)])
        self.root = self.common.randrange(SIZE)
        ops = ["SUM", "PRODUCT", "MIN", "MAX"] + ["BAND", "BOR", "BXOR"] * (
            not dtype.is_floating_point
        )
        self.op = getattr(dist.ReduceOp, ops[int(self.common.random() * len(ops))])

    def __call__(self, *shape):
        values = torch.randint(3, shape or self.shape, generator=self.own).to(self.dtype)
        if not self.scattered or RANK % 3 == 2:
            return values
        if RANK % 3 and values.ndim > 1:
            return values.transpose(0, -1).contiguous().transpose(0, -1)
        return torch.stack([values, values], -1)[..., 1]

    def each(self):
        return [self() for _ in range(SIZE)]


def all_reduce(make, **how):
    return (t := make()), dist.all_reduce(t, make.op, **how)


def all_reduce_coalesced(make, **how):
    return (ts := [make(), make(3)]), dist.all_reduce_coalesced(ts, make.op, **how)


def reduce(make, **how):
    work = dist.reduce(t := make(), make.root, make.op, **how)
    return [t] * (make.root == RANK), work  # Gloo scribbles on the others'


def reduce_scatter(make, **how):
    return (t := make()), dist.reduce_scatter(t, make.each(), make.op, **how)


def reduce_scatter_tensor(make, **how):
    return (t := make(2, 3)), dist.reduce_scatter_tensor(t, make(2 * SIZE, 3), make.op, **how)


def broadcast(make, **how):
    return (t := make()), dist.broadcast(t, make.root, **how)


def all_gather(make, **how):
    return (ts := make.each()), dist.all_gather(ts, make(), **how)


def all_gather_coalesced(make, **how):
    lists = [[make(), make(3)] for _ in range(SIZE)]
    return list(itertools.chain(*lists)), dist.all_gather_coalesced(lists, [make(), make(3)], **how)


def all_gather_into_tensor(make, **how):
    return (t := make(2 * SIZE, 3)), dist.all_gather_into_tensor(t, make(2, 3), **how)


def gather(make, **how):
    ts = make.each() if make.root == RANK else None
    return ts or [], dist.gather(make(), ts, make.root, **how)


def scatter(make, **how):
    return (t := make()), dist.scatter(
        t, make.each() if make.root == RANK else None, make.root, **how
    )


def all_to_all_single(make, **how):
    counts = [[make.common.randrange(4) for _ in range(SIZE)] for _ in range(SIZE)]
    sent, received = counts[RANK], [row[RANK] for row in counts]
    t = make(sum(received), 3)
    return t, dist.all_to_all_single(t, make(sum(sent), 3), received, sent, **how)


def all_to_all(make, **how):
    return (ts := make.each()), dist.all_to_all(ts, make.each(), **how)


REDUCTIONS = [all_reduce, all_reduce_coalesced, reduce, reduce_scatter, reduce_scatter_tensor]
MOVES = [
    broadcast,
    all_gather,
    all_gather_coalesced,
    all_gather_into_tensor,
    gather,
    scatter,
    all_to_all_single,
    all_to_all,
]


def compare_with_gloo(calls, dtypes, gloo_dtype=None):
    for seed, (call, dtype, later) in enumerate(itertools.product(calls, dtypes, (False, True))):
        ours, work = call(Inputs(seed, dtype, True), async_op=later)
        assert work.wait() if later else work is None
        theirs, _ = call(Inputs(seed, gloo_dtype or dtype, False), group=GLOO)
        for a, b in zip(*([x] if torch.is_tensor(x) else x for x in (ours, theirs)), strict=True):
            assert torch.equal(a.to(torch.complex128), b.to(dtype).to(torch.complex128)), (
                call,
                dtype,
            )


def case_reductions_equal_gloos():
    compare_with_gloo(REDUCTIONS, REDUCED)


def case_moves_equal_gloos():
    compare_with_gloo(MOVES, REDUCED)
    compare_with_gloo(MOVES, ONLY_MOVED, torch.float32)


def case_gather_into_one_tensor():
    def gather_single(tensor, whole, dst):
        if hasattr(dist, "gather_single"):  # from torch 2.14 on
            return dist.gather_single(tensor, whole, dst)
        options = dist.GatherOptions()
        options.rootRank = dst
        dist.group.WORLD.gather_single(whole, tensor, options).wait()

    expected = torch.arange(6.0 * SIZE).view(SIZE, 2, 3)
    for whole in (torch.zeros(6 * SIZE), torch.zeros(3, 2 * SIZE).t()):
        gather_single(expected[RANK], whole, 1)
        assert torch.equal(whole.reshape_as(expected), expected * (RANK == 1))


def case_mean_sparse_and_unequal_sizes():
    dist.all_reduce(mean := torch.tensor([RANK + 1j]), dist.ReduceOp.AVG)
    assert mean == (SIZE - 1) / 2 + 1j
    dist.all_reduce(sparse := torch.eye(SIZE)[RANK].to_sparse())
    assert sparse.to_dense().eq(1).all()
    dist.all_gather(parts := [torch.empty(n) for n in range(SIZE)], torch.full([RANK], 1.0 * RANK))
    assert [part.tolist() for part in parts] == [[n] * n for n in range(SIZE)]


def case_objects():
    dist.all_gather_object(everyones := [None] * SIZE, {"rank": "x" * RANK})
    assert everyones == [{"rank": "x" * rank} for rank in range(SIZE)]
    dist.broadcast_object_list(things := [RANK, {RANK}], 1)
    assert things == [1, {1}]
    dist.gather_object(RANK, gathered := [None] * SIZE if RANK == 1 else None, 1)
    assert gathered in (None, list(range(SIZE)))
    dist.scatter_object_list(mine := [None], list(map(str, range(SIZE))), 0)
    assert mine == [str(RANK)]
    if RANK == 0:
        dist.send_object_list(["hello"], 1)
    elif RANK == 1:
        assert (dist.recv_object_list(words := [None], 0), words) == (0, ["hello"])


def case_async_calls_do_not_wait_and_may_cross_between_groups():
    other, a, b = dist.new_group(), torch.ones(50_000), torch.ones(3)
    calls = [(a, None), (b, other)][:: 1 if RANK % 2 else -1]
    works = [dist.all_reduce(t, group=group, async_op=True) for t, group in calls]
    chained = works[0].get_future().then(lambda future: future.value()[0] + 1)
    while not works[1].is_completed():
        time.sleep(0.001)
    assert chained.wait().eq(SIZE + 1).all()
    assert torch.cat([a, b]).eq(SIZE).all()
    with torch.inference_mode():
        dist.all_reduce(scattered := torch.ones(4, 2)[:, 0], async_op=True).wait()
    assert scattered.eq(SIZE).all()
    dist.destroy_process_group(other)


def case_a_wait_can_time_out_and_be_repeated():
    if RANK:
        dist.barrier(GLOO)
    work = dist.all_reduce(t := torch.ones(1), async_op=True)
    if not RANK:
        with pytest.raises(RuntimeError, match=r"timed out after 0\.05 s"):
            work.wait(timedelta(seconds=0.05))
        assert not work.is_completed()
        dist.barrier(GLOO)
    assert work.wait() and work.is_success() and t == SIZE


def case_functional_collectives():
    world, mine = dist.group.WORLD, torch.full([SIZE], RANK + 1.0)
    total = functional.all_reduce(mine, "sum", world)
    dist.all_reduce(total, dist.ReduceOp.MAX)
    assert total.eq(sum(range(SIZE + 1))).all()
    assert functional.reduce_scatter_tensor(mine, "avg", 0, world) == (SIZE + 1) / 2
    expected = torch.arange(1.0, SIZE + 1)
    assert torch.equal(functional.all_gather_tensor(mine[:1], 0, world), expected)
    assert torch.equal(functional.all_to_all_single(mine, None, None, world), expected)


def case_messages_of_every_dtype_round_a_ring():
    for dtype, count in itertools.product([*REDUCED, *ONLY_MOVED], (0, 3, 100_000)):
        sent, got = torch.full([count, 2], RANK % 2).to(dtype), torch.zeros(count, 2).to(dtype)
        batch = [
            dist.P2POp(dist.isend, sent[:, 0], NEXT),
            dist.P2POp(dist.irecv, got[:, 1], PREVIOUS),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        assert got.to(torch.complex64).eq(torch.tensor([0, PREVIOUS % 2])).all(), dtype


def case_tags_and_any_source():
    if RANK:
        works = [dist.isend(torch.full([70_000], RANK * tag), 0, tag=tag) for tag in (1, 2)]
        assert all(work.wait() for work in works)
        return
    for tag in (2, 1):
        boxes = [torch.zeros(70_000, dtype=torch.int64) for _ in range(SIZE - 1)]
        works = [dist.irecv(box, tag=tag) for box in boxes[1:]]
        sources = [dist.recv(boxes[0], tag=tag), *(w.wait() and w.source_rank() for w in works)]
        assert sorted(sources) == list(range(1, SIZE))
        assert all(box.eq(source * tag).all() for box, source in zip(boxes, sources, strict=True))


def case_a_message_moves_while_its_receiver_is_elsewhere():
    t = torch.full([1_000_000], RANK)
    if RANK == 0:
        dist.send(t, 1)
    work = dist.irecv(t, 0) if RANK == 1 else None
    dist.barrier(GLOO)
    assert not work or work.get_future().wait()[0].eq(0).all()


def case_subgroups_have_their_own_ranks():
    pairs = [dist.new_group([low, low + SIZE // 2]) for low in range(SIZE // 2)]
    low, pair = RANK % (SIZE // 2), pairs[RANK % (SIZE // 2)]
    high = low + SIZE // 2
    dist.all_reduce(total := torch.full([100_000], RANK), group=pair)
    dist.broadcast(source := torch.tensor(RANK), high, pair)
    assert total.eq(low + high).all() and source == high
    if high == RANK:
        dist.send(torch.tensor(7), low, pair)
    else:
        assert dist.recv(source, group=pair) == high and source == 7
    with pytest.raises(ddp.MismatchError, match=f"rank {high} called") as info:
        dist.all_reduce(torch.ones(1 + RANK), group=pair)
    assert info.value.culprits == (low, high)


def case_a_group_can_be_split_and_its_parts_split_again():
    evens, odds = list(range(0, SIZE, 2)), list(range(1, SIZE, 2))
    part, mine = dist.split_group(split_ranks=[evens, odds]), [evens, odds][RANK % 2]
    dist.all_reduce(total := torch.tensor(RANK), group=part)
    assert (dist.get_process_group_ranks(part), total) == (mine, sum(mine))
    if RANK % 2:
        last = dist.split_group(part, [[len(odds) - 1]])
        assert (last and dist.get_process_group_ranks(last)) == (
            [RANK] if odds[-1] == RANK else None
        )
    dist.barrier(dist.split_group(split_ranks=[evens + odds]))
    with pytest.raises(ddp.MismatchError, match="same split_ranks"):
        dist.split_group(split_ranks=[[0, 1]] if RANK else [[0], [1]])


def case_each_rank_scales_its_values_before_a_premul_sum():
    expected = sum(range(1, SIZE + 1)) / 2
    for factor in ((RANK + 1) / 2, torch.tensor([(RANK + 1) / 2])):
        op, ones = dist._make_nccl_premul_sum(factor), torch.ones(SIZE)
        dist.all_reduce(everywhere := torch.tensor(1.0), op, async_op=True).wait()
        dist.reduce(on_root := torch.ones(2), 1, op)
        dist.reduce_scatter_tensor(share := torch.zeros(1), ones, op)
        assert everywhere == share == expected and ones.eq(1).all()
        assert on_root.eq(expected if RANK == 1 else 1).all()


def case_disagreements_are_caught():
    odd = RANK == 1
    for call in (
        lambda: dist.all_reduce(torch.ones(2, dtype=torch.int32 if odd else torch.float32)),
        lambda: dist.all_reduce(torch.ones(2 + odd), async_op=True).wait(),
        lambda: dist.reduce(torch.ones(2), int(odd)),
        lambda: dist.all_gather(list(torch.ones(SIZE, 2 + odd)), torch.ones(2 + odd)),
        lambda: dist.all_to_all_single(torch.ones(SIZE, 2), torch.ones(SIZE, 2 + odd)),
    ):
        with pytest.raises(ddp.MismatchError) as info:
            call()
        assert info.value.culprits == (1,) or SIZE == 2
    if RANK == 0:
        dist.send(torch.ones(2), 1)
    elif odd:
        with pytest.raises(
            ddp.MismatchError, match="sent 2 float32 to rank 1, which expected 2 int"
        ):
            dist.recv(torch.ones(2, dtype=torch.int32), 0)


def case_what_is_unsupported_is_named():
    world, start = dist.group.WORLD, ddp.torch_backend.init_process_group
    for call, words in (
        (lambda: dist.all_reduce(torch.tensor(1), dist._make_nccl_premul_sum(2.0)), "int64"),
        (lambda: dist.all_reduce(torch.ones(1), dist.ReduceOp.BOR), "or of float32"),
        (lambda: dist.broadcast(torch.ones(1).to_sparse(), 0), "sparse"),
        (lambda: world.allreduce([torch.ones(1)] * 2), "several tensors"),
        (lambda: dist.split_group(split_ranks=[[0, SIZE]]), "ranks of the parent"),
        (lambda: dist.isend(torch.ones(1), NEXT, tag=-3), "tag -3"),
        (lambda: start("cpu:gloo,cuda:nccl", "env://", None, SIZE, RANK), "already been started"),
        (lambda: start(timeout=timedelta(seconds=5)), "already been started"),
        (lambda: start(timeout=5), "positive datetime.timedelta"),
        (lambda: start(timedelta(seconds=5)), "as in timeout="),
        (lambda: start("xla"), "cannot stand in"),
        (lambda: start(world_size=SIZE + 1), f"this is rank {RANK} of {SIZE}"),
        (lambda: start(init_method=f"tcp://a:1?rank={NEXT}"), f"got rank={NEXT}"),
    ):
        with pytest.raises(ddp.UsageError, match=words):
            call()


def case_torchruns_variables_are_set():
    assert [os.environ[name] for name in ("RANK", "WORLD_SIZE")] == [str(RANK), str(SIZE)]
    assert int(os.environ["LOCAL_RANK"]) == ddp.init().local_rank


if __name__ == "__main__":
    run_cases(globals())
    dist.set_debug_level(dist.DebugLevel.INFO)
    dist.destroy_process_group()
    assert dist.get_debug_level() == dist.DebugLevel.INFO
    os.environ["TORCH_DISTRIBUTED_DEBUG"] = "OFF"
    ddp.torch_backend.init_process_group()  # it can be started again, and need not be destroyed
    assert dist.get_debug_level() == dist.DebugLevel.OFF
    dist.all_reduce(torch.ones(1), async_op=True)
