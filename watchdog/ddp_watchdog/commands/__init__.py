"""The `ddp` command, and the four subcommands that need neither torch nor MPI."""
