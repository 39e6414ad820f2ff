"""The checked allreduce.

Every allreduce enters `Group.call`, which journals it and checks its arguments. Its values then go
by the first of these ways that applies:

1. NCCL or Gloo, if any rank wants that (paths/choice.py).
2. Along with the argument check, by a plan that is kept for the next such call. That is a
   `SmallSum` at first, and an `AllreducePlan` once the group has changed to compiled code. From
   then on a repeated call is made in C alone (c/repeating.c), which journals and checks it too.
3. The host's shared window (paths/staging.py).
4. MPI.
"""

import functools

import torch

from ddp.comm.core.argument_check import line_numbers
from ddp.comm.core.group import Group
from ddp.comm.core.header_exchange import BEGUN, DONE, NOT_BEGUN, InlineValues
from ddp.comm.ops import small_sums
from ddp.comm.ops.allreduce_spec import AllreduceSpec
from ddp.comm.ops.shared_exchange import AllreducePlan, SharedHeaderExchange, open_compiled_exchange
from ddp.comm.paths import choice, transfers
from ddp.comm.paths.staging import WindowPath, staging_for
from ddp.comm.paths.tensors import for_path, write_back
from ddp.comm.paths.transfers import type_name
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.frames import Site, users_lines

COMPILE_AFTER_CALLS = 16  # a group that is used less would not repay the time and the memory
_MOST_PLANS = 256


def allreduce(
    group: Group, tensor: torch.Tensor, op: str, label: str, site: Site | None = ()
) -> None:
    """Reduce `tensor` in place. A `site` of None stands for the user's lines that led here."""
    lines = None if site is None else line_numbers(site)
    progress = group.repeat(tensor, op, label, lines) if group.repeat else NOT_BEGUN
    if progress == DONE:
        return
    values = for_path(group, tensor, "allreduce")
    arguments = describe_reduction(op, values.dtype, values.numel())
    size = values.nbytes
    address = values.data_ptr()
    window = staging_for(group, label, arguments, size)
    wants_library = choice.wants_library(group, values)
    plan = None
    if not wants_library and _can_be_planned(group, values, op):
        spec = AllreduceSpec(op, label, values.dtype, size, arguments)
        plan = _plan_for(group, spec, values.numel(), window)
    with group.call(
        "allreduce",
        label,
        arguments,
        size,
        site=users_lines() if site is None else site,
        wants_library=wants_library,
        inline=plan,
        address=address,
        begun=progress == BEGUN,
    ) as library_wanted:
        if library_wanted:
            _reduce_by_library(group, values, op)
        elif plan:
            plan.reduce(address)
        elif window:
            window.allreduce(values, op)
        else:
            choice.paths_of(group).mpi.allreduce(values, op)
        _compile_if_due(group)
    write_back(tensor, values)


def _can_be_planned(group: Group, values: torch.Tensor, op: str) -> bool:
    is_supported = values.dtype in small_sums.TYPES and op in small_sums.OPS
    return is_supported and group.size > 1 and values.numel() > 0


def _plan_for(
    group: Group, spec: AllreduceSpec, count: int, window: WindowPath | None
) -> InlineValues | None:
    """Return the group's plan for this allreduce, or make one. None if it is too large for one."""
    key = spec.op, spec.label, spec.dtype, count
    if key in group.plans:
        return group.plans[key]
    exchange = group.header_exchange
    is_small = not window and spec.size <= small_sums.most_bytes(group)
    stays_in_window = window and len(group.hosts) == 1
    plan: InlineValues
    if isinstance(exchange, SharedHeaderExchange) and (is_small or stays_in_window):
        plan = AllreducePlan(group, exchange, window, spec)
    elif is_small:
        plan = small_sums.SmallSum(group, spec)
    else:
        return None
    if len(group.plans) >= _MOST_PLANS:
        group.plans.clear()
    group.plans[key] = plan
    return plan


def _reduce_by_library(group: Group, values: torch.Tensor, op: str) -> None:
    """Reduce over NCCL or Gloo, or over MPI if that library cannot be used."""
    with choice.path_for_call(group, library_wanted=True, device=values.device) as path:
        readable = path.take(values)
        path.allreduce(readable, op)
    write_back(values, readable)


def _compile_if_due(group: Group) -> None:
    """Count this allreduce, and change to compiled code once there have been enough.

    It runs inside the call, so that every rank changes at the same point.
    """
    group.allreduces += 1
    is_due = group.allreduces == COMPILE_AFTER_CALLS and group.size > 1
    if is_due and (exchange := open_compiled_exchange(group)):
        group.header_exchange = exchange
        group.plans.clear()
        group.repeat = exchange.repeater(group)


@functools.lru_cache(maxsize=1024)
def describe_reduction(op: str, dtype: torch.dtype, count: int) -> str:
    """Put a reduction into words for the argument check. Raises if it cannot be done."""
    if op not in transfers.OPERATORS:
        raise UsageError(f"allreduce has no op {op!r}.\nUse one of {list(transfers.OPERATORS)}.")
    inexact = dtype.is_floating_point or dtype.is_complex
    bitwise = op in ("and", "or", "xor")
    if (
        dtype not in transfers.REDUCIBLE
        or (op == "mean" and not inexact)
        or (bitwise and inexact)
        or (op in ("min", "max") and dtype.is_complex)
    ):
        raise UsageError(
            f"allreduce cannot take the {op} of {type_name(dtype)} values.\n"
            f"Convert the tensor to {'int32 or int64' if bitwise else 'float32 or float64'}."
        )
    return f"({op} of {count:,} {type_name(dtype)})"
