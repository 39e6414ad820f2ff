"""One update, and one evaluation, each equal to what a single process would compute."""

import contextlib
import functools
from dataclasses import dataclass

import torch

from ddp.comm import collectives, gpus
from ddp.comm.group import Group
from ddp.data.loader import Batch, DataLoader
from ddp.sync.batch_norm import spans_ranks
from ddp.sync.slice_gradients import ScatteringOptimizer
from ddp.sync.wrapper import DistributedDataParallel
from ddp.train.data.inputs import Presentation
from ddp.train.modes import evaluating
from ddp.train.options import Options
from ddp.train.output.breakdown import Breakdown
from ddp.train.task import Task


@dataclass(frozen=True)
class Evaluation:
    """The figures of one pass over a held-out set."""

    loss: float
    accuracy: float | None
    samples: int

    def __str__(self) -> str:
        accuracy = "" if self.accuracy is None else f"  accuracy {self.accuracy:.2%}"
        return f"test loss {self.loss:.4g}{accuracy}"


@dataclass(frozen=True)
class Learner:
    """Trains and evaluates a wrapped model on batches."""

    world: Group
    model: DistributedDataParallel
    optimizer: torch.optim.Optimizer
    task: Task
    present: Presentation
    options: Options
    device: torch.device
    breakdown: Breakdown

    @functools.cached_property
    def _runs_even_without_samples(self) -> bool:
        return spans_ranks(self.model)

    def _inputs_and_targets(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """The targets stay where they can be counted and checked without waiting for a GPU."""
        return gpus.send_to(self.device, batch.data[0]), self.task.targets(batch.data[1])

    def update(self, batch: Batch, rate: float) -> torch.Tensor:
        """Return this rank's term of the global mean loss. Nothing here waits for a GPU."""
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
        inputs, targets = self._inputs_and_targets(batch)
        count = self.task.count(targets)
        weight = batch.weight_by(count) if self.task.per_position else batch.weight
        parts, half = self.options.accumulate, self.options.precision == "bf16"
        if not self._runs_even_without_samples:
            parts = min(parts, batch.size)
        if not parts:
            self.model.sync_gradients()
            self.breakdown.lap("backward")
            return term
        pairs = zip(inputs.tensor_split(parts), targets.tensor_split(parts), strict=True)
        for number, (some_inputs, some_targets) in enumerate(pairs, start=1):
            with contextlib.nullcontext() if number == parts else self.model.no_sync():
                with torch.autocast(self.device.type, torch.bfloat16, half):
                    outputs = self.model(self.present(some_inputs))
                loss = self.task.loss_sum(outputs, some_targets) * (weight / max(count, 1))
                term += loss.detach().double() / self.world.size
                self.breakdown.lap("forward")
                loss.backward()
            self.breakdown.lap("backward")
        return term

    def _clip(self, limit: float) -> None:
        for parameter in self.model.parameters():
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()  # torch takes no norm of a sparse one
        if isinstance(self.optimizer, ScatteringOptimizer):
            self.optimizer.clip_gradients(limit)
        else:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), limit)

    def evaluate(self, loader: DataLoader) -> Evaluation:
        """In full precision, so that the saved weights give the same figure."""
        self.model.sync_buffers()
        totals = torch.zeros(4, dtype=torch.float64)
        with evaluating(self.model):
            for batch in loader:
                if batch.size:
                    inputs, targets = self._inputs_and_targets(batch)
                    outputs = self.model(self.present(inputs))
                    correct = self.task.correct(outputs, targets) if self.task.classes else 0
                    loss_sum = self.task.loss_sum(outputs, targets).item()
                    sums = [loss_sum, correct, self.task.count(targets), batch.size]
                    totals += torch.tensor(sums, dtype=torch.float64)
        collectives.allreduce(self.world, totals, "sum", "evaluation")
        loss, accuracy = (totals[:2] / totals[2]).tolist()
        return Evaluation(loss, accuracy if self.task.classes else None, int(totals[3]))
