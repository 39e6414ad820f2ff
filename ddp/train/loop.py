"""The training loop: step, evaluate, save."""

import time
from dataclasses import dataclass

from ddp.comm.session import Session, phase
from ddp.data.loader import Batch, DataLoader
from ddp.train.drill import Drill
from ddp.train.learner import Learner
from ddp.train.progress import Progress
from ddp.train.run_folder import Metrics
from ddp.train.schedule import Schedule
from ddp.train.weights import WEIGHTS_NAME, save_weights
from ddp_watchdog.errors import DdpError, UsageError


@dataclass(frozen=True)
class Outputs:
    metrics: Metrics
    progress: Progress


@dataclass(frozen=True)
class Training:
    session: Session
    learner: Learner
    schedule: Schedule
    train_loader: DataLoader
    test_loader: DataLoader | None
    most_epochs: int | None
    drill: Drill | None
    outputs: Outputs | None  # on rank 0

    def run(self) -> None:
        started = time.perf_counter()
        while True:
            last = self._train_epoch()
            with phase("evaluate"):
                self._evaluate(last)
            if last.step == self.schedule.steps or last.epoch == self.most_epochs:
                break
        with phase("save"):
            self._save(last.step, time.perf_counter() - started)

    def _train_epoch(self) -> Batch:
        batch, started = None, time.perf_counter()
        for batch in self.train_loader:
            if self.drill:
                self.drill.strike(self.session.rank, batch.step)
            rate = self.schedule.rate(batch.step)
            loss = self.learner.update(batch, rate)
            seconds = time.perf_counter() - started
            started += seconds
            if self.outputs:
                speed = round(batch.global_size / seconds, 1)
                where = {"split": "train", "step": batch.step, "epoch": batch.epoch}
                self.outputs.metrics.add(**where, loss=loss, samples_per_s=speed, lr=rate)
                self.outputs.progress.trained(batch.step, loss, batch.global_size, seconds)
            if batch.step == self.schedule.steps:
                break
        if batch is None:
            raise UsageError(
                "--data: the training set gave no samples for a new epoch.\n"
                "Make its __iter__ start from the beginning each time."
            )
        return batch

    def _evaluate(self, last: Batch) -> None:
        started = time.perf_counter()
        result = None if self.test_loader is None else self.learner.evaluate(self.test_loader)
        if not self.outputs:
            return
        if result:
            speed = round(result.samples / (time.perf_counter() - started), 1)
            where = {"split": "test", "step": last.step, "epoch": last.epoch}
            accuracy = {} if result.accuracy is None else {"accuracy": result.accuracy}
            self.outputs.metrics.add(**where, loss=result.loss, samples_per_s=speed, **accuracy)
        self.outputs.progress.evaluated(last.epoch, str(result or ""))

    def _save(self, step: int, seconds: float) -> None:
        module, path = self.learner.model.module, self.session.run_dir / WEIGHTS_NAME
        if any(parameter.isnan().any() for parameter in module.parameters()):
            raise DdpError(
                f"The update at step {step} left NaN in the weights, so they were not saved.\n"
                "Lower --lr, or set --clip-norm."
            )
        if self.outputs:
            self.outputs.progress.close()
            save_weights(module, path)
            self.outputs.progress.say(f"Trained {step} steps in {seconds:.1f} s. Weights: {path}")
        self.session.world.barrier("saved")
