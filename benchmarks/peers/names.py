"""The contenders' names, which the driver needs without starting MPI."""

TORCH_DEFAULT = "PyTorch DDP, defaults"
TORCH_TUNED = "PyTorch DDP, bucket views"
ZERO = "PyTorch DDP, ZeRO"
TORCH_BF16 = "PyTorch DDP, bf16 hook"
TORCH_LOW_RANK = "PyTorch DDP, PowerSGD hook"
TORCH_RANK_1 = "PyTorch DDP, PowerSGD hook of rank 1"
TORCH_ON_OURS = "PyTorch DDP on our backend"
WRAPPER = "mpi-ddp"
BF16 = "mpi-ddp, bf16 on the wire"
LOW_RANK = "mpi-ddp, PowerSGD"
RANK_1 = "mpi-ddp, PowerSGD of rank 1"
SHARDED = "mpi-ddp, sharded"
SHARED = "mpi-ddp, sharded and shared"
NO_SYNC = "no sync"

ON_ONE_HOST = [TORCH_DEFAULT, TORCH_TUNED, ZERO, TORCH_ON_OURS, WRAPPER, SHARDED, SHARED, NO_SYNC]
COMPRESSED = [TORCH_BF16, TORCH_LOW_RANK, TORCH_RANK_1, BF16, LOW_RANK, RANK_1]
ACROSS_HOSTS = [TORCH_DEFAULT, TORCH_TUNED, WRAPPER, *COMPRESSED, NO_SYNC]
GROWING = [WRAPPER, NO_SYNC]
