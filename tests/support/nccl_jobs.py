"""Starts the programs of nccl_faults.py under `ddp watch`, and knows what each report must say."""

from launching import PROGRAMS, QUICK
from ports import store_options
from verdicts import NEVER, SHORT

NCCL_FAULTS = PROGRAMS / "nccl_faults.py"
_BLOCKING = {"TORCH_NCCL_BLOCKING_WAIT": "1"}
_EAGER = {"TEST_EAGER": "1", "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING": "0"}
# torch waits four times this long between its timeout and its abort.
_NCCLS = NEVER | {"TEST_NCCL_TIMEOUT_S": "4", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "750"}
# Whose timeout ends the hang, and how.
SETTINGS = {
    "ours": SHORT,
    "ours_blocking": SHORT | _BLOCKING,
    "nccls": _NCCLS,  # torchrun has it abort the communicators, and then the process
    "nccls_plain": _NCCLS | {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "3"},  # as under other launchers
    "nccls_blocking": _NCCLS | _BLOCKING,  # the wait raises
    "eager_as_rocm": SHORT | _EAGER | {"TEST_AS_ROCM": "1"},
}
_ALL = "ours ours_blocking nccls nccls_plain nccls_blocking"

# The cause, the culprits, the call that is waited for, and the settings that it is tried under.
EXPECTED = {
    "busy": ("stalled", [1], "allreduce", _ALL),
    "holds_the_gil": ("stalled", [1], "allreduce", "ours nccls"),
    "stalls_in_training": ("stalled", [2], "allreduce", "ours_blocking nccls"),
    "comes_too_late": ("stalled", [1], "allreduce", "nccls"),
    "stuck_kernel": ("stalled", [1], "allreduce", _ALL),
    "stuck_kernel_before_a_barrier": ("stalled", [1], "barrier", "ours nccls"),
    "groups_in_a_circle": ("deadlock", [0, 1, 2], "allreduce", "ours nccls"),
    "misses_a_batch": ("stalled", [1], "recv", "ours nccls nccls_blocking"),
    "misses_a_batch_that_connects": ("stalled", [1], "recv", "ours"),
    "misses_the_groups_first_call": ("stalled", [2], "connect", "ours"),
    "skips_new_group": ("mismatch", [2], "new_group", "ours"),
    "misses_a_device_mesh": ("stalled", [2], "new_group", "ours"),
}
FAULTY = [f"{name}-{how}" for name, expected in EXPECTED.items() for how in expected[-1].split()]
HEALTHY = [f"healthy-{how}" for how in ("ours", "ours_blocking", "eager_as_rocm")]
HEALTHY += ["recovers_from_a_timeout-ours_blocking"]  # otherwise NCCL's watchdog aborts it


def watch(start, case, env=None):
    """Three ranks that share a GPU. A case is a program's name and a setting's."""
    name, how = case.split("-")
    env = QUICK | {"NCCL_SOCKET_IFNAME": "lo"} | SETTINGS[how] | (env or {})
    command = ["torchrun", "--nproc-per-node=3", *store_options(), NCCL_FAULTS, name]
    return start(["watch", "--", *command], ranks=0, env=env, program="ddp")
