"""Programs on NCCL that know nothing of mpi-ddp, for three ranks: `nccl_faults.py NAME`.

With TEST_NCCL_TIMEOUT_S, NCCL's own timeout is that short from just before the fault.
"""

import contextlib
import ctypes
import os
import sys
import time
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from pauses import begin_pause, busy_pause

RANK, SIZE = int(os.environ["RANK"]), 3
GPU = torch.device("cuda", 0)
NCCL_TIMEOUT_S = float(os.environ.get("TEST_NCCL_TIMEOUT_S", 600))
FOR_EVER = 10**12  # cycles


def join(is_eager=False):
    os.environ["NCCL_HOSTID"] = f"host-{RANK}"  # ranks on different hosts may share a GPU
    torch.cuda.set_device(GPU)
    dist.init_process_group("nccl", device_id=GPU if is_eager else None)


def ones(count=1000):
    return torch.ones(count, device=GPU)


def reduce(group=None):
    """Only a call with a work can time out under TORCH_NCCL_BLOCKING_WAIT."""
    has_work = "TORCH_NCCL_BLOCKING_WAIT" in os.environ
    if work := dist.all_reduce(values := ones(), group=group, async_op=has_work):
        work.wait()
    # When NCCL aborts the call, this fails before the process is aborted too.
    assert values[0].item() == dist.get_world_size(group)


def warm_up(*groups):
    """Makes each group's communicator, and only then shortens its timeout."""
    groups = groups or [dist.group.WORLD]
    for group in groups:
        reduce(group)
    reduce()
    for group in groups:
        group._get_backend(GPU).options._timeout = timedelta(seconds=NCCL_TIMEOUT_S)


def exchange(*messages):
    for work in dist.batch_isend_irecv([dist.P2POp(op, ones(), peer) for op, peer in messages]):
        work.wait()
    torch.cuda.synchronize()


def busy():
    join()
    warm_up()
    while RANK == 1:
        sum(range(10_000))
    reduce()


def holds_the_gil():
    join()
    warm_up()
    if RANK == 1:
        torch.cuda._sleep(10**9)  # so the GPU is last seen to be behind
    reduce()
    if RANK == 1:
        ctypes.PyDLL(None).sleep(600)
    reduce()


def stalls_in_training():
    """The others run ahead of their GPUs, and only then wait."""
    join()
    model = DistributedDataParallel(torch.nn.Linear(4, 4).to(GPU))
    for step in range(6):
        if step == 3:
            warm_up()
            time.sleep(600 * (RANK == 2))
        model(ones(4)).sum().backward()
    torch.cuda.synchronize()
    time.sleep(600)


def comes_too_late():
    """Rank 1 comes after NCCL's timeout, but before its abort, and its own call ends well."""
    join()
    warm_up()
    time.sleep((NCCL_TIMEOUT_S + 1) * (RANK == 1))
    for _ in range(3):
        reduce()


def stuck_kernel():
    join()
    warm_up()
    torch.cuda._sleep(FOR_EVER * (RANK == 1))
    reduce()


def stuck_kernel_before_a_barrier():
    join(is_eager=True)
    warm_up()
    torch.cuda._sleep(FOR_EVER * (RANK == 1))
    dist.barrier()


def groups_in_a_circle():
    """Every rank has made both of its calls, and only the GPUs wait."""
    join()
    groups = [dist.new_group([first, (first + 1) % SIZE]) for first in range(SIZE)]
    warm_up(*(groups[first] for first in sorted([RANK, (RANK - 1) % SIZE])))
    dist.all_reduce(values := ones(), group=groups[RANK])
    dist.all_reduce(values, group=groups[RANK - 1])
    values[0].item()
    time.sleep(600)


def _pipeline_step():
    """Rank 2 needs only rank 0, which also needs rank 1."""
    batches = [[(dist.isend, 2), (dist.irecv, 1)], [(dist.isend, 0)], [(dist.irecv, 0)]]
    exchange(*batches[RANK])


def misses_a_batch():
    join()
    warm_up()
    _pipeline_step()
    if RANK != 1:
        _pipeline_step()
    time.sleep(600)


def misses_a_batch_that_connects():
    join()
    warm_up()
    if RANK != 1:
        _pipeline_step()
    time.sleep(600)


def misses_the_groups_first_call():
    """A batch between ranks 0 and 1 makes the group's communicator, which needs rank 2 too."""
    join()
    if RANK != 2:
        exchange((dist.isend, 1 - RANK), (dist.irecv, 1 - RANK))
    time.sleep(600)


def skips_new_group():
    join(is_eager=True)
    if RANK != 2:
        dist.new_group([0, 1])
    reduce()


def misses_a_device_mesh():
    join(is_eager=True)
    time.sleep(600 * (RANK == 2))
    init_device_mesh("cuda", (1, SIZE), mesh_dim_names=("data", "tensor"))


def healthy():
    """Each kind of call, and then waits that outlast the timeout."""
    warnings.simplefilter("ignore")  # torch's own, about the device of a barrier
    join(is_eager="TEST_EAGER" in os.environ)
    _every_kind_of_call()
    graph = _capture_while_a_call_is_unfinished()
    busy_pause()  # an evaluation on every rank, after which no call may seem unfinished
    if RANK == 0:
        busy_pause()  # and one on rank 0, while the others wait on their GPUs
    reduce()
    lasts = begin_pause() if RANK == 1 else lambda: False
    while lasts():  # and one on a GPU
        torch.cuda._sleep(10**8)
        torch.cuda.synchronize()
    dist.barrier()
    del graph
    dist.destroy_process_group()


def _every_kind_of_call():
    mine, got = RANK * ones(1), ones(1)
    ring = (dist.isend, mine, (RANK + 1) % SIZE), (dist.irecv, got, (RANK - 1) % SIZE)
    for work in dist.batch_isend_irecv([dist.P2POp(*message) for message in ring]):
        work.wait()
    assert got.item() == (RANK - 1) % SIZE
    if RANK < 2:
        (dist.recv if RANK else dist.send)(got, 1 - RANK)
    with dist._coalescing_manager():
        dist.all_reduce(first := mine.clone())
        dist.all_reduce(second := mine + 1)
    assert (first.item(), second.item()) == (3, 6)
    dist.all_to_all(parts := list(ones(SIZE).split(1)), [mine] * SIZE)
    assert torch.cat(parts).tolist() == [0, 1, 2]
    dist.all_gather_object(objects := [None] * SIZE, "x" * RANK)
    assert objects == ["", "x", "xx"]
    pair = dist.new_group([0, 1])
    if "TEST_EAGER" in os.environ:  # ranks 1 and 2 now have different names for this group
        pair = dist.split_group(split_ranks=[[1, 2]])
    dist.all_reduce(ones(), async_op=True)  # and nobody waits for it
    if isinstance(pair, dist.ProcessGroup):
        reduce(pair)
    last = dist.new_group()  # no later call shows that this group's have ended
    reduce(last)
    time.sleep(0.5)
    with dist._coalescing_manager(last, GPU, async_ops=True) as batch:
        dist.broadcast(first := mine.clone(), 1, last, async_op=True)
    batch.wait()
    assert first.item() == 1


def _capture_while_a_call_is_unfinished():
    """The watcher would query that call's events, which may spoil the capture."""
    graph, total = torch.cuda.CUDAGraph(), ones(1)
    if "TEST_AS_ROCM" in os.environ:  # a thread's capture mode then has no effect, as on ROCm 7.0
        begin, end = graph.capture_begin, graph.capture_end
    else:  # as another library would capture, without torch's Python
        base = super(torch.cuda.CUDAGraph, graph)
        begin, end = base.capture_begin, base.capture_end
    torch.cuda._sleep(2 * 10**9)
    dist.all_reduce(ones())
    with torch.cuda.stream(torch.cuda.Stream()):
        begin(pool=None, capture_error_mode="global")
        dist.all_reduce(total)
        time.sleep(1)
        end()
    graph.replay()
    assert total.item() == 3
    return graph


def recovers_from_a_timeout():
    """Rank 0 gives a group up, as fault-tolerant programs do, and then computes for long."""
    join()
    spare = dist.new_group([0, 1])
    if RANK < 2:
        reduce(spare)
    if RANK == 0:
        with contextlib.suppress(dist.DistBackendError):
            dist.all_reduce(ones(), group=spare, async_op=True).wait(timedelta(seconds=0.5))
            raise AssertionError("the call has no partner, and cannot end")
    reduce()
    if RANK == 0:  # it would seem to wait for rank 1, which waits for it
        busy_pause()
    reduce()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    if "TEST_AS_ROCM" in os.environ:
        torch.cuda.init()
        torch.cuda.device_count()  # which torch remembers, so it will not ask AMD's tools
        torch.version.hip = "7.0"
    globals()[sys.argv[1]]()
