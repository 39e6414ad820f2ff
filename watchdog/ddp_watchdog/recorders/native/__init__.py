"""The recorder for MPI calls that are made from C, C++ or Fortran."""
