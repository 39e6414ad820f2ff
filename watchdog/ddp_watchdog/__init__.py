"""Finds out why a job stopped making progress. Internal to mpi-ddp; needs neither torch nor MPI."""
