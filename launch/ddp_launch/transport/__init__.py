"""Chooses TCP or RDMA before MPI starts, and tells the MPI library."""
