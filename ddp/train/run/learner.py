"""Makes one update or one evaluation, with the result that a single process would compute."""

import contextlib
import functools
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_map_only

from ddp.comm.core.group import Group
from ddp.comm.ops.allreduce import allreduce
from ddp.data.loader import Batch, DataLoader
from ddp.sync.batch_norm import spans_ranks
from ddp.sync.slice_gradients import ScatteringOptimizer
from ddp.sync.wrapper import DistributedDataParallel
from ddp.train.common.options import Options
from ddp.train.data.collating import Pair
from ddp.train.data.inputs import Inputs, on_device, tensors_of
from ddp.train.model.modes import evaluating
from ddp.train.model.objective import Objective, scores_in
from ddp.train.model.scores import Evaluation, Sums
from ddp.train.output.breakdown import Breakdown
from ddp_watchdog.model.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Learner:
    """Trains and evaluates a wrapped model on batches."""

    world: Group
    model: DistributedDataParallel
    optimizer: torch.optim.Optimizer
    objective: Objective
    options: Options
    device: torch.device
    breakdown: Breakdown

    @functools.cached_property
    def _runs_even_without_samples(self) -> bool:
        """Whether the forward pass has collectives, which a rank with no samples must join too."""
        return spans_ranks(self.model)

    def update(self, batch: Batch, rate: float) -> torch.Tensor:
        """Make one step, and return this rank's term of the global mean loss.

        Nothing here waits for a GPU.
        """
        self.breakdown.lap("data")
        self.optimizer.zero_grad()
        loss = self._backward(batch)
        if self.options.clip_norm:
            self._clip(self.options.clip_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.breakdown.lap("optimizer")
        return loss

    def _backward(self, batch: Batch) -> torch.Tensor:
        term = torch.zeros((), dtype=torch.float64, device=self.device)
        objective = self.objective
        inputs, targets = batch.data
        # The targets stay on the CPU, to be counted and checked without waiting for a GPU.
        inputs = on_device(self.device, inputs)
        count = objective.task.count(targets)
        weight = batch.weight_by(count) if objective.task.per_position else batch.weight
        parts = self.options.accumulate
        use_bf16 = self.options.precision == "bf16"
        if not self._runs_even_without_samples:
            parts = min(parts, batch.size)
        if not parts:
            self.model.sync_gradients()
            self.breakdown.lap("backward")
            return term
        pairs = _in_parts(inputs, targets, parts)
        for number, (some_inputs, some_targets) in enumerate(pairs, start=1):
            with contextlib.nullcontext() if number == parts else self.model.no_sync():
                with torch.autocast(self.device.type, torch.bfloat16, enabled=use_bf16):
                    outputs = objective.call(self.model, some_inputs, some_targets)
                loss = objective.loss_sum(outputs, some_targets) * (weight / max(count, 1))
                term += loss.detach().double() / self.world.size
                self.breakdown.lap("forward")
                loss.backward()
            self.breakdown.lap("backward")
        return term

    def _clip(self, limit: float) -> None:
        for parameter in self.model.parameters():
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()  # torch cannot clip a sparse gradient
        if isinstance(self.optimizer, ScatteringOptimizer):
            self.optimizer.clip_gradients(limit)
        else:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), limit)

    def evaluate(self, loader: DataLoader) -> Evaluation:
        """Collective. Evaluate in full precision, as a user of the saved weights would."""
        self.model.sync_buffers()
        objective = self.objective
        sums = Sums(self.objective.task)
        with evaluating(self.model):
            for batch in loader:
                if batch.size:
                    inputs, targets = batch.data
                    outputs = objective.call(self.model, on_device(self.device, inputs), targets)
                    scores = scores_in(outputs) if objective.task.scored else None
                    sums.add(scores, targets, objective.loss_sum(outputs, targets).item())
        allreduce(self.world, sums.values, "sum", "evaluation")
        return sums.result()


def _in_parts(inputs: Inputs, targets: torch.Tensor, parts: int) -> list[Pair]:
    """Split a batch into `parts` smaller batches, for --accumulate."""
    if parts == 1:
        return [(inputs, targets)]
    if any(tensor.shape[:1] != targets.shape[:1] for tensor in tensors_of(inputs)):
        raise UsageError(
            "--accumulate cannot divide a batch in which a tensor has no row for each sample.\n"
            "Leave it out, or make the collate function give such rows."
        )

    def part(number: int) -> Pair:
        some_inputs = tree_map_only(torch.Tensor, lambda t: t.tensor_split(parts)[number], inputs)
        return some_inputs, targets.tensor_split(parts)[number]

    return [part(number) for number in range(parts)]
