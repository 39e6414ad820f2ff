"""`python -m ddp.watch`: journals the MPI calls of an unedited mpi4py program."""
