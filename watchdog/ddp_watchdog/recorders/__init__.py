"""What journals the calls of a program that knows nothing of mpi-ddp. Internal."""
