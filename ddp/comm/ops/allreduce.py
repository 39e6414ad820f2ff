"""The checked allreduce. One that comes again follows the plan that its first call made."""

import functools

import torch

from ddp.comm.core.argument_check import line_numbers
from ddp.comm.core.group import Group
from ddp.comm.core.header_exchange import InlineValues
from ddp.comm.core.timeline import timeline
from ddp.comm.ops import small_sums
from ddp.comm.ops.shared_exchange import AllreducePlan, SharedHeaderExchange, open_compiled_exchange
from ddp.comm.paths import choice, transfers
from ddp.comm.paths.staging import WindowPath, staging_for
from ddp.comm.paths.tensors import for_path, write_back
from ddp.comm.paths.transfers import type_name
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.frames import Site

COMPILE_AFTER_CALLS = 16  # a group that is used less would not repay the time and the memory
_MOST_PLANS = 256
_TENSOR, _STRIDED = torch.Tensor, torch.strided


def allreduce(group: Group, tensor: torch.Tensor, op: str, label: str, site: Site = ()) -> None:
    plain = type(tensor) is _TENSOR and tensor.is_cpu and tensor.layout is _STRIDED
    plan = plain and group.plans.get((op, label, tensor.dtype, tensor.numel()))
    if not (plan and tensor.is_contiguous()) or tensor.is_neg():
        return _allreduce_any(group, tensor, op, label, site)
    payload, roll_call = plan
    address = tensor.data_ptr()
    begun = False
    if type(payload) is AllreducePlan and timeline.spans is None:
        begun = payload.lane is group.journal.local.lane  # not on another thread, or after a fork
        if begun and payload.run(address, line_numbers(site)):
            return
    with group.call(*roll_call, None, site, False, payload, address, begun) as voted:
        if voted:
            _through_elected_path(group, tensor.detach(), op)
        else:
            payload.reduce(address)
        _count_call(group)


def _allreduce_any(group: Group, tensor: torch.Tensor, op: str, label: str, site: Site) -> None:
    values = for_path(group, tensor, "allreduce")
    arguments = describe_reduction(op, values.dtype, values.numel())
    roll_call = "allreduce", label, arguments, values.nbytes
    window, vote = staging_for(group, roll_call), choice.wants_library(group, values)
    payload = None if vote else _plan(group, values, op, roll_call, window)
    address = values.data_ptr()
    with group.call(*roll_call, None, site, vote, payload, address) as voted:
        if voted:
            _through_elected_path(group, values, op)
        elif payload:
            payload.reduce(address)
        else:
            (window or choice.paths_of(group).mpi).allreduce(values, op)
        _count_call(group)
    write_back(tensor, values)


def _through_elected_path(group: Group, values: torch.Tensor, op: str) -> None:
    path = choice.path_for_call(group, True, values.device)
    path.allreduce(taken := path.take(values), op)
    write_back(values, taken)


def _plan(
    group: Group,
    values: torch.Tensor,
    op: str,
    roll_call: tuple[str, str, str, int],
    window: WindowPath | None,
) -> InlineValues | None:
    dtype, size, meeting = values.dtype, values.nbytes, group.header_exchange
    if dtype not in small_sums.TYPES or op not in small_sums.OPS or group.size == 1 or not size:
        return None
    if (key := (op, roll_call[1], dtype, values.numel())) in group.plans:
        return group.plans[key][0]
    small = not window and size <= small_sums.most_bytes(group)
    payload: InlineValues
    if isinstance(meeting, SharedHeaderExchange) and (small or (window and len(group.hosts) == 1)):
        payload = AllreducePlan(group, meeting, window, op, dtype, roll_call)
    elif small:
        payload = small_sums.SmallSum(group, op, dtype, size)
    else:
        return None
    if len(group.plans) >= _MOST_PLANS:
        group.plans.clear()
    group.plans[key] = payload, roll_call
    return payload


def _count_call(group: Group) -> None:
    """Inside a call, so that every rank changes to the board at the same point."""
    group.allreduces += 1
    if (
        group.allreduces == COMPILE_AFTER_CALLS
        and group.size > 1
        and (board := open_compiled_exchange(group))
    ):
        group.header_exchange, group.plans = board, {}


@functools.lru_cache(maxsize=1024)
def describe_reduction(op: str, dtype: torch.dtype, count: int) -> str:
    """Also refuses one that cannot be done."""
    if op not in transfers.OPERATORS:
        raise UsageError(f"allreduce has no op {op!r}.\nUse one of {list(transfers.OPERATORS)}.")
    inexact, bitwise = dtype.is_floating_point or dtype.is_complex, op in ("and", "or", "xor")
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
