"""torch.distributed programs that know nothing of mpi-ddp: `torch_faults.py NAME [HOW]`.

With HOW, `spawn` or `fork`, the program starts its three ranks itself. They use Gloo, or share a
GPU with TEST_BACKEND=nccl. A comment names the line that a report must show.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

if (
    sys.argv[1] == "blocked_before_init"
    and os.environ.get("RANK", os.getenv("SLURM_PROCID")) == "1"
):
    time.sleep(600)  # blocked_before_init

import psutil
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pauses import busy_pause, idle_pause

BACKEND = os.environ.get("TEST_BACKEND", "gloo")


def join(timeout_s=1800):
    if "RANK" not in os.environ:  # as scripts for srun do
        os.environ["RANK"] = os.environ["SLURM_PROCID"]
        os.environ["WORLD_SIZE"] = os.environ["SLURM_NTASKS"]
    if BACKEND == "nccl":  # ranks that seem to be on different hosts may share a GPU
        os.environ["NCCL_HOSTID"] = f"host-{os.environ['RANK']}"
        torch.cuda.set_device(0)
        torch.set_default_device("cuda")
    dist.init_process_group(BACKEND, timeout=timedelta(seconds=timeout_s))
    return dist.get_rank()


def reduce(**options):
    work = dist.all_reduce(values := torch.ones(1000), **options)
    values[0].item()  # on NCCL, it is here that a rank waits
    return work


def steps(faulty_rank, count=5, timeout_s=1800):
    """Yields whether this is the step, and the rank, of the fault."""
    rank = join(timeout_s)
    for step in range(count):
        yield (rank, step) == (faulty_rank, 3)
        reduce()


def compute_on(rank):
    if int(os.environ["RANK"]) == rank:
        busy_pause()


def blocked():
    for now in steps(2):
        if now:
            threading.Event().wait()  # blocked


def blocked_before_init():
    list(steps(None))


def holds_the_gil():
    for now in steps(1):
        if now:
            ctypes.PyDLL(None).sleep(600)  # holds_the_gil


def stopped():
    for now in steps(2):
        if now:
            os.kill(os.getpid(), signal.SIGSTOP)  # stopped


def killed():
    for now in steps(2):
        if now:
            os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    for now in steps(2):
        if now:
            ctypes.string_at(0)  # segfault


def raises_and_lingers():
    try:
        for now in steps(2):
            if now:
                # As on a host so busy that the watchdog's thread gets no turn.
                sys.modules["ddp_watchdog.rank.watchdog"].Watchdog.running._monitor.stop()
                raise ValueError("an unreadable sample")
    finally:
        dist.destroy_process_group()
        if os.environ["RANK"] == "2":
            time.sleep(600)


def raises():
    try:
        for now in steps(2):
            if now:
                raise ValueError("an unreadable sample")  # raises
    finally:
        dist.destroy_process_group()  # so the others lose their connections, and raise first
        time.sleep(0.5 * (os.environ["RANK"] == "2"))


def leaves_early():
    try:
        for now in steps(0):
            if now:
                return
    except RuntimeError:
        sys.exit("lost a peer")


def other_call():
    for now in steps(0):
        if now:
            dist.broadcast(torch.zeros(1000), 0)  # other_call


def other_size_after_a_caught_error():
    # The watchdog's thread sees the error, and gets no further turn before Gloo aborts a rank.
    for now in steps(2):
        if now or os.environ["RANK"] == "1":
            watchdog = sys.modules["ddp_watchdog.rank.watchdog"].Watchdog.running
            watchdog._monitor.stop()
            try:
                {}[os.environ["RANK"]]
            except KeyError:
                watchdog._look_inside()
        dist.barrier()
        dist.all_reduce(torch.ones(5000 if now else 1000))


def other_size():
    for now in steps(2):
        dist.barrier()
        dist.all_reduce(torch.ones(5000 if now else 1000))  # other_size


def other_dtype():
    for now in steps(1):
        dist.all_reduce(torch.ones(8, dtype=torch.int32 if now else torch.float32))  # other_dtype


def all_send_first():
    rank, size = join(), dist.get_world_size()
    dist.send(torch.zeros(1000), (rank + 1) % size)  # all_send_first
    dist.recv(torch.zeros(1000), (rank - 1) % size)


def groups_in_a_circle():
    rank, size = join(), dist.get_world_size()
    groups = [dist.new_group([first, (first + 1) % size]) for first in range(size)]
    reduce(group=groups[rank])  # groups_in_a_circle
    reduce(group=groups[rank - 1])


def behind_a_subgroup():
    rank = join()
    pair = dist.new_group([1, 2])
    if rank == 2:
        time.sleep(600)  # behind_a_subgroup
    if rank:
        reduce(group=pair)
    reduce()


class StuckData(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        if (os.environ["RANK"], index) == ("1", 3):
            threading.Event().wait()  # loader_worker
        return torch.ones(4)


def loader_worker():
    """The others wait in C++, in DDP's backward."""
    join()
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    for batch in torch.utils.data.DataLoader(StuckData(), num_workers=1):
        model(batch).sum().backward()


def extra_batch():
    rank = join()
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    for _ in range(4 + (rank == 1)):
        model(torch.ones(4)).sum().backward()
    dist.destroy_process_group()


def waits_later():
    """As on NCCL: the call returns at once, and the rank blocks where no hook sees it."""
    rank = join()
    for step in range(5):
        if (rank, step) == (2, 3):
            time.sleep(600)  # waits_later
        done = threading.Event()
        reduce(async_op=True).get_future().add_done_callback(lambda _, done=done: done.set())
        done.wait()


def stalls_in_training():
    rank = join()
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    for step in range(5):
        if step == 3:
            Path(f"running-{rank}").write_text(str(os.getpid()))
            time.sleep(600 * (rank == 2))  # stalls_in_training
        model(torch.ones(4)).sum().backward()
        model.module.weight.grad.sum().item()


def own_timeout():
    rank = join()
    group = dist.new_group(timeout=timedelta(seconds=3))
    for step in range(5):
        if (rank, step) == (2, 3):
            time.sleep(600)  # own_timeout
        reduce(group=group)


def compiled():
    from torch.distributed import _functional_collectives as functional

    @torch.compile(backend="aot_eager")
    def step(x):
        y = functional.all_reduce(x * 2, "sum", dist.group.WORLD) + 1
        torch._dynamo.graph_break()
        dist.barrier(async_op=True).wait()
        return y

    rank = join()
    for number in range(4):
        if (rank, number) == (1, 2):
            time.sleep(600)  # compiled
        assert step(torch.ones(3)).tolist() == [7] * 3


def fsdp():
    from torch.distributed.fsdp import fully_shard

    rank = join()
    model = fully_shard(torch.nn.Linear(6, 6))
    for step in range(4):
        loss = model(torch.ones(6)).sum()
        if (rank, step) == (2, 2):
            time.sleep(600)  # fsdp
        loss.backward()
        loss.item()


def unwaited_send():
    rank = join()
    dist.barrier()
    if rank == 0:
        Path("sender").write_text(str(os.getpid()))
        dist.isend(torch.ones(16), 1)
    dist.barrier()
    if rank == 1:
        while psutil.pid_exists(int(Path("sender").read_text())):
            time.sleep(0.05)
        dist.recv(torch.ones(16), 0)


def world_too_large():
    dist.init_process_group("gloo", world_size=4)  # world_too_large


def rank_given_twice():
    dist.init_process_group("gloo", rank=min(int(os.environ["RANK"]), 1))  # rank_given_twice


def teardown_blocks():
    list(steps(None))
    dist.ProcessGroup.shutdown = lambda _: time.sleep(600)
    dist.destroy_process_group()  # teardown_blocks


def child_outlives():
    list(steps(None))
    if dist.get_rank() == 0:
        torch.multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,)).start()
    dist.destroy_process_group()


def fails_at_first():
    if (os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]) == ("1", "1"):
        time.sleep(2)  # so that the others look its address up before it has given the new one
    for now in steps(1):
        if now and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            time.sleep(600)
    dist.destroy_process_group()


def runs_until_told():
    rank = join()
    Path(f"running-{rank}").write_text(str(os.getpid()))
    while True:
        dist.all_reduce(values := torch.ones(100_000))
        values[0].item()
        time.sleep(0.02)


def healthy():
    """Each part looks like a fault for longer than the timeout."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        idle_pause()  # all are slow to start
    compute_on(1)  # and one is slower
    rank = join()
    compute_on(0)  # an evaluation
    every_kind_of_call(rank, dist.get_world_size())
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    with model.join():
        for _ in range(2 + 3 * rank):
            model(torch.ones(4)).sum().backward()
    store = dist.distributed_c10d._get_default_store()
    dist.destroy_process_group()
    compute_on(2)  # between two process groups
    size = int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", store=dist.PrefixStore("2", store), rank=rank, world_size=size)
    if rank == 0:
        with contextlib.suppress(RuntimeError):  # Gloo refuses it, and the others never know
            dist.all_gather([torch.ones(2)] * size, torch.ones(1))
    dist.barrier()
    if rank == 1:
        os._exit(0)
    compute_on(0)  # saving the model
    dist.destroy_process_group()


def every_kind_of_call(rank, size):
    def ranks():
        return torch.arange(size, dtype=torch.float32)

    mine, parts = torch.tensor([float(rank)]), list(torch.zeros(size, 1))
    dist.all_gather(parts, mine)
    assert torch.cat(parts).equal(ranks())
    dist.gather(mine, parts if rank == 1 else None, dst=1)
    dist.scatter(part := torch.zeros(1), parts if rank == 2 else None, src=2)
    assert part.equal(mine)
    dist.reduce(mine.clone(), 0, dist.ReduceOp.MAX)
    dist.broadcast_object_list([list(range(rank))], 1)
    dist.all_gather_object(objects := [None] * size, "x" * rank)
    assert objects == ["x" * other for other in range(size)]
    dist.all_reduce(sparse := torch.eye(size)[: rank + 1].sum(0).to_sparse())
    assert sparse.to_dense().equal(size - ranks())
    dist.all_to_all_single(got := torch.zeros(size), ranks())
    assert got.equal(mine.repeat(size))
    uneven = torch.zeros(size * (rank + 1)), torch.ones(size * (size + 1) // 2)
    dist.all_to_all_single(*uneven, [rank + 1] * size, list(range(1, size + 1)))
    if torch.__version__ >= "2.9":
        dist.reduce_scatter_tensor(part, ranks())
        assert part.equal(mine * size)
    sent = dist.isend(mine, (rank + 1) % size, tag=5)
    assert dist.recv(part, tag=5) == (rank - 1) % size
    sent.wait()
    works = [reduce(async_op=True) for _ in range(3)]
    for work in works if rank else reversed(works):
        work.wait()
    dist.monitored_barrier()


def started_by_us(rank, name):
    os.environ.update(RANK=str(rank), WORLD_SIZE="3")
    globals()[name]()


if __name__ == "__main__":
    torch.set_num_threads(1)
    if len(sys.argv) > 2:
        torch.multiprocessing.start_processes(
            started_by_us, (sys.argv[1],), 3, start_method=sys.argv[2]
        )
    else:
        globals()[sys.argv[1]]()
