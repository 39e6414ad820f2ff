"""Jobs that know nothing of mpi-ddp, for `ddp attach`. Usage: unwatched.py LIBRARY CASE.

Each rank writes its pid to `running-RANK` once it has made its first collective. The job ends when
the file `go` appears, unless it is stuck in a call.
"""

import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

GO = Path("go")


class Mpi:
    def __init__(self):
        from mpi4py import MPI

        self.mpi, self.world = MPI, MPI.COMM_WORLD
        self.rank, self.size = self.world.rank, self.world.size

    def allreduce(self, size=4, value=0):
        data = bytearray([value]) * size
        self.world.Allreduce(self.mpi.IN_PLACE, [data, self.mpi.UINT8_T], self.mpi.MAX)
        return data[0]

    def barrier(self):
        self.world.Barrier()  # mpi barrier


class Gloo:
    def __init__(self, **place):
        import torch

        self.torch, self.dist = torch, torch.distributed
        self.dist.init_process_group("gloo", **place)
        self.rank, self.size = self.dist.get_rank(), self.dist.get_world_size()

    def allreduce(self, size=4, value=0):
        data = self.torch.full([size], value, dtype=self.torch.uint8)
        self.dist.all_reduce(data, self.dist.ReduceOp.MAX)
        return data[0].item()

    def barrier(self):
        self.dist.barrier()  # gloo barrier


def wait_for_go():
    while not GO.exists():
        time.sleep(0.2)  # wait_for_go


def stall(job):
    if job.rank == job.size - 1:
        wait_for_go()
    job.allreduce()


def stall_before_pickled_calls(job):
    if job.rank == 1:
        wait_for_go()
    job.world.allreduce(1)


def stall_while_one_polls(job):
    if job.rank == 1:
        wait_for_go()
    request = job.world.Ibarrier()
    while job.rank == 0 and not request.Test():
        pass
    request.Wait()


def stall_in_training(job):
    """Rank 0 waits inside backward, and rank 1 for an asynchronous call."""
    model = job.torch.nn.parallel.DistributedDataParallel(job.torch.nn.Linear(2, 2))
    group = job.dist.new_group([1, 2])
    Path(f"training-{job.rank}").touch()
    if job.rank == 2:
        server = socket.create_server(("127.0.0.1", 0))
        Path("port").write_text(str(server.getsockname()[1]))
        socket.create_connection(server.getsockname()).recv(1)  # stall_in_training
    if job.rank == 1:
        job.dist.all_reduce(job.torch.ones(1), group=group, async_op=True).wait()
    model(job.torch.ones(1, 2)).sum().backward()


def stall_while_the_store_is_asked(job):
    """As NCCL's heartbeat thread does."""

    def ask(store):
        while not store.check(["dump"]):
            time.sleep(0.5)

    store = job.dist.distributed_c10d._get_default_store()
    threading.Thread(target=ask, args=[store], daemon=True).start()
    stall(job)


def mismatch(job):
    job.barrier() if job.rank == 0 else job.allreduce()


def stopped(job):
    if job.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)  # stopped
    job.allreduce()


def early_exit(job):
    if job.rank:
        job.allreduce()


def two_communicators(job):
    other = job.world.Dup()
    (other if job.rank else job.world).Barrier()


def large_messages(job):
    while not job.allreduce(1 << 20, GO.exists()):
        pass


def long_evaluation(job):
    while job.rank == 0 and not GO.exists():
        sum(range(10**8))
    job.allreduce()


def uneven_work(job):
    """No stack ever differs: rank 0 is always asleep, and the others are always in the call."""
    while not job.allreduce(value=GO.exists()):
        time.sleep(1.0 * (job.rank == 0))


def run(job, case):
    job.allreduce()
    Path(f"running-{job.rank}").write_text(str(os.getpid()))
    globals()[case](job)
    if isinstance(job, Gloo):  # a rank aborts if Gloo frees a tensor while Python shuts down
        job.dist.destroy_process_group()


def spawned(rank, case):
    address = f"tcp://127.0.0.1:{os.environ['TEST_PORT']}"
    run(Gloo(init_method=address, rank=rank, world_size=2), case)


if __name__ == "__main__":
    library, name = sys.argv[1:]
    if library == "spawn":
        import torch.multiprocessing

        torch.multiprocessing.spawn(spawned, (name,), nprocs=2)
    else:
        run(Mpi() if library == "mpi" else Gloo(), name)
