"""The contenders' names, which the driver needs without starting MPI."""

TORCH_DEFAULT = "PyTorch DDP, defaults"
TORCH_TUNED = "PyTorch DDP, bucket views"
ZERO = "PyTorch DDP, ZeRO"
TORCH_ON_OURS = "PyTorch DDP on our backend"
WRAPPER = "mpi-ddp"
BF16 = "mpi-ddp, bf16 on the wire"
SHARDED = "mpi-ddp, sharded"
SHARED = "mpi-ddp, sharded and shared"
NO_SYNC = "no sync"

ON_ONE_HOST = [TORCH_DEFAULT, TORCH_TUNED, ZERO, TORCH_ON_OURS, WRAPPER, SHARDED, SHARED, NO_SYNC]
ACROSS_HOSTS = [TORCH_DEFAULT, TORCH_TUNED, WRAPPER, BF16, NO_SYNC]
GROWING = [WRAPPER, NO_SYNC]
