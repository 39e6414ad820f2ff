"""mpi-ddp against its peers. Run `make bench`."""
