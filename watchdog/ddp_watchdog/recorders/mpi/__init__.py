"""Journals the calls of mpi4py."""
