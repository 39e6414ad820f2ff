"""Follows one replica of a model through its updates, and writes what the others must match."""

import math
import time
import zlib
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ddp_watchdog.journal.training_log import TrainingLog
from ddp_watchdog.model.evidence import Frame
from ddp_watchdog.model.training import (
    CHECKSUM_DIGITS,
    PATIENCE_IF_AVERAGED,
    PATIENCE_IF_BYPASSED,
    PATIENCE_UNDER_NO_SYNC,
    Digest,
    Model,
    NonFinite,
)
from ddp_watchdog.recorders.torch_distributed.training import checksums
from ddp_watchdog.recorders.torch_distributed.training.stopwatch import Stopwatch

# The part of the training's time that digests may take. They may take more if that is enough for
# one at every update, which gives a difference its exact step.
_BUDGET, _BUDGET_FOR_EVERY_UPDATE = 0.002, 0.006
_MOST_INPUTS = 8
_MOST_BUCKETS = 1024
_MOST_OPTIMIZERS = 4  # so many updates may follow one forward pass


class Schedule:
    """Spaces the digests so that they stay within their budget.

    Each rank chooses its own spacing. That is a power of two, so all share the updates of the
    rank with the widest.
    """

    def __init__(self) -> None:
        self.every = 1
        self._costs_s: deque[float] = deque(maxlen=3)
        self._previous: tuple[int, float] | None = None

    def note(self, updates: int, cost_s: float, now: float) -> None:
        """Take account of a digest that has just been made."""
        self._costs_s.append(cost_s)
        previous, self._previous = self._previous, (updates, now)
        if previous and len(self._costs_s) == self._costs_s.maxlen:
            update_s = (now - previous[1]) / (updates - previous[0])
            share = min(self._costs_s) / update_s
            is_cheap = share <= _BUDGET_FOR_EVERY_UPDATE
            self.every = 1 if is_cheap else 2 ** math.ceil(math.log2(share / _BUDGET))


class Replica:
    """This rank's copy of one model."""

    def __init__(
        self,
        name: str,
        parameters: Mapping[str, torch.Tensor],
        *,
        replicas: int,
        is_first: bool,
        log: TrainingLog,
        stopwatch: Stopwatch,
    ) -> None:
        """`name` is the same on all the replicas. The one that `is_first` names the parameters."""
        self._name = name
        self._replicas = replicas
        self._is_first = is_first
        self._log = log
        self._stopwatch = stopwatch
        self._parameters = {n: p for n, p in parameters.items() if self._can_sum(p)}
        self.ids = set(map(id, self._parameters.values()))
        self.compares_weights = self.compares_inputs = False
        self.where: Frame | None = None
        self.updates = 0
        self._schedule = Schedule()
        self._inputs: list[Any] = []
        self._inputs_cost_s = 0.0
        self._forward_at = -_MOST_OPTIMIZERS - 1  # the count of updates at the latest forward pass
        self._averages = False  # whether the wrapper was to average that pass
        self._gradient_sums: deque[Any] = deque(maxlen=_MOST_BUCKETS)
        self._is_sampled = False
        self._bad_steps: list[int] = []  # whose gradients were not finite, and may have been used
        self._is_spoilt = False

    def _can_sum(self, tensor: Any) -> bool:
        return checksums.can_sum(tensor) and (
            tensor.is_cpu or tensor.device == self._stopwatch.device
        )

    @property
    def is_training(self) -> bool:
        """Whether it has made a forward pass in training since its last update."""
        return self._forward_at == self.updates

    def before_forward(self, inputs: Any, averages: bool) -> None:
        """Note a forward pass in training, with its arguments."""
        self._forward_at = self.updates
        self._averages = averages
        if self.compares_inputs and not self.updates % self._schedule.every:
            started = time.thread_time()
            tensors = [*filter(self._can_sum, tree_leaves(inputs))][:_MOST_INPUTS]
            self._inputs = list(map(checksums.checksum, tensors))
            self._inputs_cost_s += time.thread_time() - started

    def before_averaging(self, gradient: torch.Tensor) -> None:
        """Look at a bucket of gradients while they are still this rank's own."""
        is_wanted = self.ids and not self._is_spoilt
        if is_wanted and gradient.is_floating_point() and self._can_sum(gradient):
            is_large = checksums.is_too_large_to_read(gradient)
            self._is_sampled |= is_large
            total = checksums.total_of_a_sample if is_large else checksums.total
            self._gradient_sums.append(total(gradient))

    def before_update(self, step: int, learning_rate: float | None) -> None:
        """Write a digest if one is due. `step` is the number of the update that is to come."""
        if not self.updates and self._is_first:
            self._log.write(Model(self._name, tuple(self._parameters), self.where))
        if self.updates % self._schedule.every or not (
            self.compares_weights or self.compares_inputs
        ):
            return
        started = time.thread_time()
        compared = self._parameters.values() if self.compares_weights else ()
        weights = list(map(checksums.checksum, compared))
        inputs, self._inputs = self._inputs, []
        digest = Digest(
            model=self._name,
            replicas=self._replicas,
            updates=self.updates,
            step=step - 1,
            weights="",
            inputs="",
            patience=self._patience(),
            learning_rate=learning_rate,
        )
        count = len(weights)
        self._stopwatch.fetch(
            [*weights, *inputs], lambda sums: self._write(digest, sums[:count], sums[count:])
        )
        cost_s, self._inputs_cost_s = self._inputs_cost_s + time.thread_time() - started, 0.0
        self._schedule.note(self.updates, cost_s, time.monotonic())

    def _patience(self) -> int:
        if self.updates - self._forward_at > _MOST_OPTIMIZERS:
            return PATIENCE_IF_BYPASSED
        return PATIENCE_IF_AVERAGED if self._averages else PATIENCE_UNDER_NO_SYNC

    def _write(self, digest: Digest, weights: list[int], inputs: list[int]) -> None:
        folded = ((total ^ total >> 32) & 0xFFFFFFFF for total in weights)
        weights_text = "".join(f"{total:0{CHECKSUM_DIGITS}x}" for total in folded)
        inputs_text = f"{zlib.crc32(repr(inputs).encode()):x}" if inputs else ""
        self._log.write(digest._replace(weights=weights_text, inputs=inputs_text))

    def after_update(self, step: int) -> None:
        """Look at the weights if a gradient was not finite. A loss scaler may have dropped it."""
        self.updates += 1
        sums = list(self._gradient_sums)
        self._gradient_sums.clear()
        self._stopwatch.fetch(sums, lambda sums: self._note_gradients(step, sums))
        if self._bad_steps and not self._is_spoilt:
            floats = (p for p in self._parameters.values() if p.is_floating_point())
            totals = list(map(checksums.total, filter(checksums.has_memory, floats)))
            self._stopwatch.fetch(totals, lambda sums: self._note_weights(step, sums))

    def _note_gradients(self, step: int, sums: list[float]) -> None:
        if not all(map(math.isfinite, sums)):
            self._bad_steps.append(step)

    def _note_weights(self, step: int, sums: list[float]) -> None:
        if all(map(math.isfinite, sums)):
            self._bad_steps = [bad for bad in self._bad_steps if bad > step]
        elif self._bad_steps and not self._is_spoilt:
            self._is_spoilt = True
            first = self._bad_steps[0]
            self._log.write(
                NonFinite(self._name, self._replicas, first, self._is_sampled, self.where)
            )
