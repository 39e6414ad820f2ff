"""Prints what a program can see of its interpreter and of mpi4py."""

import atexit
import ctypes
import pickle
import sys

import mpi4py

print("MPI imported:", "mpi4py.MPI" in sys.modules, "torch" in sys.modules)
mpi4py.rc.thread_level = "funneled"
from mpi4py import MPI  # noqa: E402


class Mine(MPI.Intracomm):
    pass


split, request = MPI.COMM_WORLD.Split(), MPI.COMM_WORLD.Ibarrier()
print(sys.argv, sys.path[:2], __name__, __file__, __spec__, type(MPI.__loader__))
print(MPI.Query_thread() == MPI.THREAD_FUNNELED, type(split), type(request), request.wait())
print(isinstance(split, MPI.Comm), type(Mine(split).Dup()), pickle.dumps(MPI.COMM_WORLD))
print(
    ctypes.c_void_p.from_address(MPI._addressof(split)).value == split.handle, split.Bcast.__doc__
)
atexit.register(lambda: print(pickle.dumps(Mine), split.allreduce(1)))
sys.exit(3)
