"""The watchdog of mpi-ddp. It names the rank, the call, the line and the cause of a failed job."""

__version__ = "0.1.0"
