"""Plain mpi4py programs on 3 ranks, which know nothing of the watchdog.

A docstring gives the right verdict: the cause, the culprits, and the call that is waited in.
A line that ends in `# here` must be in each culprit's stack.
"""

import atexit
import contextlib
import ctypes
import os
import sys
import threading
import time
from pathlib import Path

import mpi4py
import numpy as np

from pauses import begin_pause, busy_pause

mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
from mpi4py import MPI  # noqa: E402

if sys.argv[1] == "case_late_before_init" and os.environ["OMPI_COMM_WORLD_RANK"] == "1":
    time.sleep(600)
if sys.argv[1] == "case_the_root_reduces_in_an_exit_handler":
    atexit.register(lambda: rank or (time.sleep(1), world.Reduce(np.ones(1), np.ones(1))))
MPI.Init_thread()
world = MPI.COMM_WORLD
rank, right, left = world.rank, (world.rank + 1) % world.size, (world.rank - 1) % world.size


def big():
    return np.zeros(1 << 18)


def compute(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        sum(range(50_000))


def barrier_from_c():
    library = next(x for x in Path("/proc/self/maps").read_text().split() if "libmpi.so" in x)
    ctypes.CDLL(library).MPI_Barrier(ctypes.c_void_p(world.handle))


def case_late_before_init():
    """stalled 1 init"""


def case_stall_before_a_pickled_collective():
    """stalled 2 allgather"""
    if rank == 2:
        time.sleep(600)  # here
    world.allgather(rank)


def case_stall_at_the_head_of_a_pipeline():
    """stalled 0 recv"""
    if rank == 0:
        time.sleep(600)  # here
    world.recv(source=left)


def case_stall_behind_a_request():
    """stalled 1 iallreduce"""
    if rank == 1:
        time.sleep(600)  # here
    values = big()
    world.Iallreduce(MPI.IN_PLACE, values).Wait()


def case_waitall_spares_the_peer_that_answered():
    """stalled 2 irecv"""
    if rank == 0:
        MPI.Request.waitall([world.irecv(source=1), world.irecv(source=2)])
    if rank == 1:
        world.send("done", 0)
    time.sleep(600)  # here


def case_a_wildcard_receive_finds_the_silent_worker():
    """stalled 2 recv"""
    if rank == 0:
        [world.recv() for _ in range(2)]
    if rank == 1:
        world.send("done", 0)
    if rank == 2:
        time.sleep(600)  # here


def case_spinning_and_sleeping_pollers_are_waiting():
    """stalled 1 ibarrier"""
    if rank == 1:
        world.Iprobe()
        time.sleep(600)  # here
    request = world.Ibarrier()
    while not request.Test():
        time.sleep(0.01) if rank else None


def case_stall_across_derived_communicators():
    """stalled 2 bcast"""
    grid = world.Dup().Create_cart([1, 3]).Sub([False, True])
    pair = grid.Create(grid.group.Incl([2, 1]))
    if rank == 2:
        time.sleep(600)  # here
    if pair:
        pair.bcast(None, root=0)
    grid.Barrier()


def case_stall_in_a_halo_exchange():
    """stalled 1 sendrecv"""
    if rank == 1:
        time.sleep(600)  # here
    while True:
        world.Sendrecv(big(), right, recvbuf=big(), source=left)


def case_stall_behind_a_persistent_request():
    """stalled 0 recv"""
    if rank == 0:
        time.sleep(600)  # here
    request = world.Recv_init(big(), 0)
    request.Start()
    request.Wait()


def case_stall_beside_listener_threads():
    """stalled 1 barrier"""
    threading.Thread(target=world.Dup().recv, daemon=True).start()
    if rank == 1:
        time.sleep(600)  # here
    world.Barrier()


def case_stall_while_others_wait_in_threads():
    """stalled 1 barrier"""
    if rank == 1:
        time.sleep(600)  # here
    thread = threading.Thread(target=world.Barrier)
    thread.start()
    thread.join()


def case_stall_before_a_fence():
    """stalled 2 win_fence"""
    window = MPI.Win.Allocate(8, comm=world)
    if rank == 2:
        time.sleep(600)  # here
    window.Fence()


def case_a_rank_inside_mpi_from_c_is_innocent():
    """stalled 2 barrier"""
    other = world.Dup()
    if rank == 2:
        time.sleep(600)  # here
    barrier_from_c() if rank else other.Barrier()


def case_everyone_else_is_inside_mpi_from_c():
    """stalled 0 an_unjournalled_call"""
    if rank == 0:
        time.sleep(600)  # here
    barrier_from_c()


def case_stall_while_pickling():
    """stalled 0 bcast"""

    class Slow:
        def __reduce__(self):
            time.sleep(600)  # here

    world.bcast(Slow())


def case_stall_that_delays_only_finalize():
    """stalled 1 finalize"""
    if rank == 1:
        time.sleep(600)  # here
    MPI.Finalize()


def case_everyone_receives_first():
    """deadlock 0,1,2 recv"""
    world.recv(source=left)  # here


def case_a_bystander_is_not_in_the_cycle():
    """deadlock 0,1 ssend"""
    if rank < 2:
        world.ssend(0, 1 - rank)  # here
    world.Barrier()


def case_tags_do_not_match():
    """deadlock 0,1 send"""
    if rank < 2:
        world.Recv(big(), 0, tag=2) if rank else world.Send(big(), 1, tag=1)  # here


def case_dtypes_differ_and_mpi_lets_it_pass():
    """mismatch 1 allreduce"""
    world.Allreduce(MPI.IN_PLACE, np.ones(4, "i4" if rank == 1 else "f4"))  # here
    world.Barrier()


def case_a_mismatch_long_gone_from_the_journal():
    """mismatch 2 -"""
    world.Allreduce(MPI.IN_PLACE, np.ones(4), MPI.MAX if rank == 2 else MPI.SUM)
    for _ in range(500):
        world.Barrier()


def case_counts_differ():
    """mismatch 0 allreduce"""
    world.Allreduce(MPI.IN_PLACE, np.ones(4 if rank else 400))  # here


def case_roots_differ():
    """mismatch 2 bcast"""
    world.Bcast(big(), root=1 if rank == 2 else 0)  # here


def case_a_broadcast_has_another_type_beside_raw_bytes():
    """mismatch 1,2 bcast"""
    world.Bcast([bytearray(16), np.ones(4, "f4"), np.ones(4, "i4")][rank])  # here


def case_one_rank_closes_a_file_that_the_others_write():
    """mismatch 1 file_write_at_all"""
    file = MPI.File.Open(world, "field.bin", MPI.MODE_CREATE | MPI.MODE_RDWR)
    file.Close() if rank == 1 else file.Write_at_all(0, big())  # here


def case_a_persistent_collective_is_not_started_across_a_bridge():
    """exited 2 barrier_init"""
    bridge = world.Split(min(rank, 1)).Create_intercomm(0, world, int(rank == 0))
    request = bridge.Barrier_init()
    for _ in range(2 if rank == 2 else 3):
        request.Start()
        request.Wait()


def case_a_slow_third_rank_breaks_the_tie():
    """mismatch 0 barrier"""
    time.sleep(3 * (rank == 2))
    world.Barrier() if rank else world.allreduce(1)  # here


def case_finalize_with_a_call_unmade():
    """exited 1 barrier"""
    if rank == 1:
        MPI.Finalize()
    world.Barrier()


def case_the_sender_sent_one_message_fewer():
    """exited 1 recv"""
    for _ in range(3 - rank):
        world.send(0, 0) if rank == 1 else rank or world.recv(source=1)


def case_every_worker_has_left():
    """exited 1,2 recv"""
    world.send(0, 0) if rank else [world.recv() for _ in range(3)]


def case_a_stray_barrier_pairs_with_the_next():
    """mismatch 0 barrier"""
    for step in range(4):
        if (rank, step) == (0, 2):
            world.Barrier()  # here
        world.Barrier()
        world.allreduce(1)


def case_a_last_broadcast_that_only_the_root_makes():
    """mismatch 0 bcast"""
    if rank == 0:
        world.Bcast(np.ones(1))  # here


def case_a_finished_rank_sent_another_tag():
    """mismatch 0,1 recv"""
    if rank == 0:
        MPI.Request.Waitall([world.Isend(np.ones(1), 1, tag=tag) for tag in (27, 1)])
    if rank == 1:
        [world.Recv(np.ones(1), 0, tag=tag) for tag in (1, 72)]


def case_a_lock_is_held_across_a_barrier():
    """deadlock 0,1 -"""
    window = MPI.Win.Allocate(8, comm=world)
    for turn in range(2):
        if rank == turn:
            window.Lock(2)
            window.Get(bytearray(8), 2)
            window.Flush(2)
        world.Barrier()


def case_abort():
    """crashed 1 -"""
    if rank == 1:
        world.Abort(7)  # here
    world.Barrier()


def case_an_error_before_the_call_is_no_mismatch():
    """crashed 2 -"""
    world.Allreduce(MPI.IN_PLACE, big()[:: 1 + (rank == 2)])  # here


def case_two_ranks_work_while_one_waits():
    """healthy"""
    pair = world.Split(rank // 2)
    if rank < 2:
        lasts = begin_pause()
        while pair.allreduce(lasts()):
            time.sleep(0.25)
    world.Barrier()


def case_work_between_polls():
    """healthy"""
    lasts = begin_pause()
    while lasts() and not world.Iprobe():
        compute(0.002)


def case_work_beside_listener_threads():
    """healthy"""
    listener = threading.Thread(target=world.recv)
    listener.start()
    busy_pause()
    world.send("stop", right)
    listener.join()


def case_one_sided_work_on_an_idle_host():
    """healthy"""
    window, lasts = MPI.Win.Allocate(8, comm=world), begin_pause()
    while rank and lasts():
        window.Lock(0)
        window.Put(np.ones(1), 0)
        window.Unlock(0)
        time.sleep(0.1)
    window.Free()


def case_equal_calls_spelled_differently():
    """healthy"""
    for _ in range(100):
        values, rows = np.ones(6, "f4"), np.ones((3, 6), "f4")
        spec = [values, [values, MPI.FLOAT], [np.ones(9, "f4"), 6, "f"]][rank]
        world.Allreduce(MPI.IN_PLACE, spec, **({"op": MPI.SUM} if rank else {}))
        world.Bcast(bytearray(24) if rank else values)
        world.Gather(values if rank else MPI.IN_PLACE, None if rank else rows)
        world.Gatherv(values[: rank + 1], [rows, [1, 2, 3]])
        world.barrier() if rank else world.Barrier()
        if rank == 0:
            with contextlib.suppress(TypeError):
                world.Bcast("not a buffer")


def case_the_root_reduces_in_an_exit_handler():
    """healthy"""
    if rank:
        world.Reduce(np.ones(1), None)


def case_many_communicators_and_threads():
    """healthy"""
    for _ in range(600):
        copy = world.Dup()
        thread = threading.Thread(target=copy.Barrier)
        thread.start()
        thread.join()
        copy.Free()


def case_more_threads_at_once_than_a_journal_has_logs():
    """healthy"""

    def work(comm):
        for turn in range(20):
            comm.allgather(turn)  # a first `allreduce` would wait with the GIL held
            comm.Bcast(np.ones(turn))

    threads = [threading.Thread(target=work, args=[world.Dup()]) for _ in range(24)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def case_a_call_inside_another_on_one_rank():
    """healthy"""
    copy = world.Dup()

    class Meeting:
        def __reduce__(self):
            copy.Barrier()
            copy.allreduce(1)
            return int, ()

    if rank:
        copy.Barrier()
        copy.allreduce(1)
    world.bcast(Meeting())
    copy.Bcast(np.ones(1))


def case_idle_after_finalize():
    """healthy"""
    MPI.Finalize()
    time.sleep(5 * (rank == 0))  # not a pause, since the monitor leaves with the other ranks


def through_both_recorders():
    """Only rank 1 lacks the preloaded library. The ranks' digests must still agree."""
    wrapper = Path(MPI.Comm.Allreduce.__code__.co_filename).stem
    assert wrapper == ("collectives" if rank == 1 else "handing_over"), wrapper
    part = world.Split(0)
    for comm in (world, part, part.Dup()):
        comm.bcast(rank, root=2)
        comm.allreduce(rank, MPI.MAX)
        comm.Iallreduce(MPI.IN_PLACE, np.ones(5, "i8")).Wait()
        comm.sendrecv(rank, (rank + 1) % 3)
    case_equal_calls_spelled_differently()
    part.reduce(1, MPI.MIN if rank == 2 else MPI.SUM)  # here


def slow_rank():
    Path(f"running-{rank}").write_text(str(os.getpid()))
    while not world.allreduce(Path("go").exists()):
        time.sleep(0.1 * (rank == 1))


globals()[sys.argv[1]]()
