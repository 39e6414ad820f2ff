"""Starts the programs of torch_faults.py under `ddp watch`, and knows what each report must say."""

from launching import PROGRAMS, QUICK, TIMED_START
from ports import store_options, store_variables
from verdicts import NEVER, assert_verdict, lines_of, marked_line

TORCH_FAULTS = PROGRAMS / "torch_faults.py"
SHORT = {"DDP_HANG_TIMEOUT": "2"}

# The cause, the culprits, the call that is waited for, and whether the timeout has a part in it.
EXPECTED = {
    "blocked": ("stalled", [2], "allreduce", SHORT),
    "blocked_before_init": ("stalled", [1], "init", SHORT | TIMED_START),
    "holds_the_gil": ("stalled", [1], "allreduce", SHORT),
    "stopped": ("stopped", [2], "allreduce", SHORT),
    "killed": ("crashed", [2], None, NEVER),
    "segfault": ("crashed", [2], None, NEVER),
    "raises": ("crashed", [2], None, NEVER),
    "leaves_early": ("exited", [0], "allreduce", NEVER),
    "extra_batch": ("exited", [0, 2], "allreduce", NEVER),
    "other_call": ("mismatch", [0], "allreduce", NEVER),
    "other_size": ("mismatch", [2], "allreduce", NEVER),
    "other_dtype": ("mismatch", [1], "allreduce", NEVER),
    "all_send_first": ("deadlock", [0, 1, 2], "send", SHORT),
    "groups_in_a_circle": ("deadlock", [0, 1, 2], "allreduce", NEVER),
    "behind_a_subgroup": ("stalled", [2], "allreduce", SHORT),
    "loader_worker": ("stalled", [1], "allreduce", SHORT),
    "waits_later": ("stalled", [2], "allreduce", SHORT),
    "own_timeout": ("stalled", [2], "allreduce", NEVER),
    "compiled": ("stalled", [1], "allreduce", SHORT),
    "fsdp": ("stalled", [2], "reduce_scatter", SHORT),
    "unwaited_send": ("exited", [0], "recv", NEVER),
    "world_too_large": ("mismatch", [0, 1, 2], "init", SHORT | TIMED_START),
    "rank_given_twice": ("mismatch", [2], "init", SHORT | TIMED_START),
    "teardown_blocks": ("stalled", [0, 1, 2], "finalize", SHORT),
    "child_outlives": ("stalled", [0], "finalize", SHORT),
}
_VARIABLES = {name: expected[-1] for name, expected in EXPECTED.items()}
# The healthy program also looks hung before it joins.
_VARIABLES["healthy"] = {"DDP_HANG_TIMEOUT": "1.5"} | TIMED_START
_WITHOUT_A_LINE = ("killed", "leaves_early", "extra_batch", "unwaited_send", "child_outlives")


def variables_for(name, interface="lo"):
    quick = {} if name in ("compiled", "fsdp") else QUICK
    return quick | _VARIABLES.get(name, SHORT) | {"GLOO_SOCKET_IFNAME": interface}


def watch(start, name, how="torchrun", options=(), env=None):
    """Three ranks on this host."""
    env = variables_for(name) | (env or {})
    if how == "torchrun":
        command = [
            "torchrun",
            "--nproc-per-node=3",
            *(options or store_options()),
            TORCH_FAULTS,
            name,
        ]
    else:
        env |= store_variables()
        command = ["python", TORCH_FAULTS, name, how]
    return start(["watch", "--", *command], ranks=0, env=env, program="ddp")


def assert_expected(report, name):
    cause, culprits, op, _ = EXPECTED[name]
    assert (report["cause"], report["culprits"]) == (cause, culprits)
    assert op is None or report["collective"]["op"] == op
    for culprit in () if name in _WITHOUT_A_LINE else culprits:
        rank = report["ranks"][culprit]
        lines = [line for holder in (rank, *rank["children"]) for line in lines_of(holder)]
        assert marked_line(name, TORCH_FAULTS) in lines


def assert_diagnosed(job, name):
    report = assert_verdict(job, *EXPECTED[name][:2])
    assert_expected(report, name)
    return report
