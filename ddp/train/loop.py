"""The training loop: step, evaluate, save."""

import sys
import time
from dataclasses import dataclass
from functools import partial

from ddp.checkpoint import signals
from ddp.checkpoint.saver import Saver
from ddp.data.loader import DataLoader
from ddp.session import Session, phase
from ddp.train.drill import Drill
from ddp.train.learner import Learner
from ddp.train.losses import Losses
from ddp.train.output.progress import Progress
from ddp.train.output.run_folder import WEIGHTS_NAME, Metrics
from ddp.train.output.trace import Trace
from ddp.train.output.weights import save_weights
from ddp.train.schedule import Schedule
from ddp_watchdog.model.errors import DdpError, UsageError


@dataclass(frozen=True)
class Outputs:
    """Where rank 0 logs each step."""

    metrics: Metrics
    progress: Progress


@dataclass(frozen=True)
class Training:
    """One run of the trainer, ready to start."""

    session: Session
    learner: Learner
    schedule: Schedule
    train_loader: DataLoader
    test_loader: DataLoader | None
    most_epochs: int | None
    drill: Drill | None
    saver: Saver
    losses: Losses
    outputs: Outputs | None  # on rank 0
    trace: Trace | None

    def run(self) -> None:
        started, saver, resumed_at = time.perf_counter(), self.saver, self.saver.step
        try:
            for epoch in self.train_loader.epochs(self.most_epochs or sys.maxsize):
                if saver.step < self.schedule.steps:
                    self._train_epoch()
                with phase("evaluate"):
                    self._evaluate(epoch)
                if saver.step == self.schedule.steps:
                    break
            if saver.saved_step < saver.step:
                saver.save()
            with phase("save"):
                self._save(saver.step - resumed_at, time.perf_counter() - started)
            saver.settle()
            saver.backup.close()
        finally:
            saver.release()
        signals.stop_listening()

    def _train_epoch(self) -> None:
        batch, started = None, time.perf_counter()
        resuming = self.train_loader.state_dict()["taken"]
        self.learner.breakdown.restart()
        for batch in self.train_loader:
            if self.drill:
                self.drill.strike(self.session.rank, batch.step)
            rate = self.schedule.rate(batch.step)
            term = self.learner.update(batch, rate)
            seconds = time.perf_counter() - started
            started += seconds
            log = partial(self._log, batch.step, batch.epoch, batch.global_size, rate, seconds)
            self.losses.add(term, batch, log)
            self.saver.after_step()
            self.learner.breakdown.lap("logs and checkpoints")
            if batch.step == self.schedule.steps:
                # Inside the epoch, so that a longer run can go on from this very batch.
                if self.saver.saved_step < batch.step:
                    self.saver.save()
                break
        self.losses.catch_up()
        if batch is None and not resuming:
            raise UsageError(
                "--data: the training set gave no samples for a new epoch.\n"
                "Make its __iter__ start from the beginning each time."
            )

    def _log(
        self, step: int, epoch: int, samples: int, rate: float, seconds: float, loss: float
    ) -> None:
        if self.outputs:
            where = {"split": "train", "step": step, "epoch": epoch}
            speed = round(samples / seconds, 1)
            self.outputs.metrics.add(**where, loss=loss, samples_per_s=speed, lr=rate)
            self.outputs.progress.trained(step, loss, samples, seconds)

    def _evaluate(self, epoch: int) -> None:
        started = time.perf_counter()
        result = None if self.test_loader is None else self.learner.evaluate(self.test_loader)
        if not self.outputs:
            return
        if result:
            speed = round(result.samples / (time.perf_counter() - started), 1)
            where = {"split": "test", "step": self.saver.step, "epoch": epoch}
            accuracy = {} if result.accuracy is None else {"accuracy": result.accuracy}
            self.outputs.metrics.add(**where, loss=result.loss, samples_per_s=speed, **accuracy)
        self.outputs.progress.evaluated(epoch, str(result or ""))

    def _save(self, steps: int, seconds: float) -> None:
        module, path = self.learner.model.module, self.session.run_dir / WEIGHTS_NAME
        if any(parameter.isnan().any() for parameter in module.parameters()):
            raise DdpError(
                f"Step {self.saver.step} left NaN in the weights, so they were not saved.\n"
                "Lower --lr, or set --clip-norm."
            )
        if self.outputs:
            self.outputs.progress.close()
            save_weights(module, path)
        lines = [self.learner.breakdown.summary(steps)] if steps else []
        if self.trace:
            lines.append(f"Trace, for https://ui.perfetto.dev: {self.trace.write()}")
        if self.outputs:
            lines.append(f"Trained {steps} steps in {seconds:.1f} s. Weights: {path}")
            self.outputs.progress.say("\n".join(lines))
        self.session.world.barrier("saved")
