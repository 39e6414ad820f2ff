"""Python programs on 3 ranks that also call MPI through extension.c: LIBRARY CASE."""

import array
import ctypes
import sys
import time

library = ctypes.CDLL(sys.argv[1])


def in_c(name, *arguments):
    function = getattr(library, name)
    function.restype = ctypes.c_size_t
    return function(*map(ctypes.c_uint64, arguments))


def numbers(count, code="d"):
    return array.array(code, [1] * count)


def exchange(comm):
    """The calls of the function with this name in C."""
    from mpi4py import MPI

    comm.Bcast(numbers(6), 1)
    comm.Reduce(numbers(6), numbers(6), MPI.MAX)
    comm.Allgather(numbers(2), numbers(6))
    comm.Reduce_scatter(numbers(6), numbers(2), [2, 2, 2])
    comm.Reduce_scatter_block(numbers(6), numbers(2))
    copy = comm.Dup()
    grouped = copy.Create_group(copy.group)
    window = MPI.Win.Allocate(8, comm=grouped)
    window.Fence()
    window.Free()
    file = MPI.File.Open(grouped, "field.bin", MPI.MODE_CREATE | MPI.MODE_RDWR)
    file.Write_at_all(0, numbers(6))
    file.Close()
    copy.Free()
    return grouped


def in_both_languages():
    """The ranks take turns to call from C, on the communicator that the last turn made."""
    from mpi4py import MPI

    comm, rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank
    for turn in range(3):
        if rank == turn:
            comm = MPI.Intracomm.fromhandle(in_c("exchange", in_c("split", comm.handle, 0)))
        else:
            comm = exchange(comm.Split(0))
    return comm


def stalls_after_calls_in_both_languages():
    from mpi4py import MPI

    comm = in_both_languages()
    if comm.rank == 2:
        time.sleep(600)
    if comm.rank == 1:
        in_c("sum", comm.handle)
    else:
        comm.Allreduce(MPI.IN_PLACE, numbers(2000, "i"))


def c_starts_mpi_and_makes_another_call():
    library.start()
    assert in_c("sum", in_c("world")) == 3
    from mpi4py import MPI

    comm = in_both_languages()
    if comm.rank == 1:
        in_c("barrier", comm.handle)
    else:
        comm.Allreduce(MPI.IN_PLACE, numbers(2000, "i"))
    MPI.Finalize()


def stalls_without_mpi4py():
    if library.start() == 2:
        time.sleep(600)
    in_c("sum", in_c("world"))


globals()[sys.argv[2]]()
