"""Checked collectives and messages on tensors.

A call goes down through four layers:

- `communicator` is the public interface.
- `ops` has a function for each operation. It enters a checked call, and moves the data inside it.
- `paths` moves the data: over MPI, through shared memory, or over NCCL or Gloo.
- `core` journals each call, and checks that all ranks make it with the same arguments.
"""
