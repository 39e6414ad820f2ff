"""The data paths that move a tensor between ranks: MPI, shared memory, NCCL and Gloo."""
