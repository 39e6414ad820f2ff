"""Ranks whose data has run out answer the others' collectives."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ddp.comm import collectives
from ddp.sync import sharded
from ddp.sync.join_announcements import GRADIENTS, SHARDED_STEP, STATISTICS, Attendance
from ddp.sync.join_state_copy import catch_up
from ddp.sync.reducer import Reducer


@contextlib.contextmanager
def joining(
    reducers: list[Reducer], followers: Sequence[Any], divide_by_all: bool
) -> Iterator[None]:
    outer = Attendance.current  # it already stands in for every model
    attendance = Attendance.current = outer or Attendance(divide_by_all)
    attendance.followers += [f for f in followers if not isinstance(f, torch.optim.Optimizer)]
    attendance.models.update(reducer.group.name for reducer in reducers)
    try:
        yield
        if not outer:
            while announcement := attendance.listen():
                _stand_in(attendance, *announcement)
    finally:
        Attendance.current = outer
    if not outer and not attendance.is_full:
        catch_up(attendance)


def _stand_in(attendance: Attendance, kind: str, detail: Any) -> None:
    if kind == GRADIENTS:
        next(r for r in Reducer.active if r.group.name == detail).stand_in(attendance)
    elif kind == SHARDED_STEP:
        sharded.by_number[detail]._step_without_data(attendance)
    else:
        zeros = torch.zeros(detail, dtype=torch.float64)
        collectives.allreduce(attendance.world, zeros, "sum", STATISTICS)
