"""What a rank can learn from its launcher and host. Internal; needs neither torch nor MPI."""
