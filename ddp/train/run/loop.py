"""The training loop: step, evaluate, save."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ddp.checkpoint import signals
from ddp.checkpoint.saver import Saver
from ddp.data.loader import DataLoader
from ddp.session import Session, phase
from ddp.train.common.drill import Drill
from ddp.train.common.reading import SPLITS
from ddp.train.model.scores import Evaluation
from ddp.train.output.events import Events
from ddp.train.output.page import render_page
from ddp.train.output.progress import Progress
from ddp.train.output.run_folder import PAGE_NAME, WEIGHTS_NAME, Metrics, writing_to
from ddp.train.output.trace import Trace
from ddp.train.output.weights import save_weights
from ddp.train.run.best import Best
from ddp.train.run.learner import Learner
from ddp.train.run.losses import Losses
from ddp.train.run.schedule import Schedule
from ddp_watchdog.model.errors import DdpError, UsageError
from ddp_watchdog.report.phrases import counted
from ddp_watchdog.system.files import write_text


@dataclass(frozen=True, kw_only=True)
class Outputs:
    """Where rank 0 logs each step, and what it needs for the page at the end of the run."""

    metrics: Metrics
    progress: Progress
    events: Events | None
    header: dict[str, str]
    labels: tuple[str, ...]

    def add(self, **row: Any) -> None:
        self.metrics.add(**row)
        if self.events:
            self.events.add(row)


@dataclass(frozen=True, kw_only=True)
class Training:
    """One run of the trainer, ready to start."""

    session: Session
    learner: Learner
    schedule: Schedule
    train_loader: DataLoader
    held_out: dict[str, DataLoader]  # by split
    begin_epoch: Callable[[int], None]
    best: Best
    most_epochs: int | None
    drill: Drill | None
    saver: Saver
    losses: Losses
    outputs: Outputs | None  # on rank 0
    trace: Trace | None

    def run(self) -> None:
        started = time.perf_counter()
        saver = self.saver
        resumed_at = saver.step
        results: dict[str, Evaluation] = {}
        try:
            for epoch in self.train_loader.epochs(self.most_epochs or sys.maxsize):
                if self.best.out_of_patience:
                    break
                self.begin_epoch(epoch)
                if saver.step < self.schedule.steps:
                    self._train_epoch()
                with phase("evaluate"):
                    results = self._evaluate(epoch)
                if saver.step == self.schedule.steps:
                    break
            if saver.saved_step < saver.step:
                saver.save()
            with phase("save"):
                lines = self._save(saver.step - resumed_at, time.perf_counter() - started)
            with phase("evaluate"):
                self._conclude(lines, results)
            saver.wait_for_write()
            saver.backup.close()
        finally:
            saver.release()
        signals.stop_listening()

    def _train_epoch(self) -> None:
        batch = None
        started = time.perf_counter()
        resuming = self.train_loader.state_dict()["taken"]
        self.learner.breakdown.restart()
        for batch in self.train_loader:
            if self.drill:
                self.drill.strike(self.session.rank, batch.step)
            rate = self.schedule.rate(batch.step)
            term = self.learner.update(batch, rate)
            seconds = time.perf_counter() - started
            started += seconds
            log = partial(
                self._log,
                step=batch.step,
                epoch=batch.epoch,
                samples=batch.global_size,
                rate=rate,
                seconds=seconds,
            )
            self.losses.add(term, batch, log)
            self.saver.after_step()
            self.learner.breakdown.lap("logs and checkpoints")
            if batch.step == self.schedule.steps:
                # Save before leaving the loader, so that a longer run resumes at the next batch.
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
        self, loss: float, *, step: int, epoch: int, samples: int, rate: float, seconds: float
    ) -> None:
        if self.outputs:
            speed = round(samples / seconds, 1)
            self.outputs.add(
                split="train", step=step, epoch=epoch, loss=loss, samples_per_s=speed, lr=rate
            )
            self.outputs.progress.trained(step, loss, samples, seconds)

    def _evaluate(self, epoch: int) -> dict[str, Evaluation]:
        results = {}
        for split, loader in self.held_out.items():
            started = time.perf_counter()
            result = results[split] = self.learner.evaluate(loader)
            if self.outputs:
                speed = round(result.samples / (time.perf_counter() - started), 1)
                self.outputs.add(
                    split=split,
                    step=self.saver.step,
                    epoch=epoch,
                    loss=result.loss,
                    samples_per_s=speed,
                    **result.metrics,
                )
        if "val" in results:
            self.best.consider(self.learner.model.module, results["val"].loss, epoch)
        if self.outputs:
            briefs = (f"{split} {result.brief}" for split, result in results.items())
            self.outputs.progress.evaluated(epoch, "  ".join(briefs))
        return results

    def _save(self, steps: int, seconds: float) -> list[str]:
        """Save the final weights and any trace, and return the lines that end the output."""
        module = self.learner.model.module
        path = self.session.run_dir / WEIGHTS_NAME
        if any(parameter.isnan().any() for parameter in module.parameters()):
            raise DdpError(
                f"Step {self.saver.step} left NaN in the weights, so they were not saved.\n"
                "Lower --lr, or set --clip-norm."
            )
        if self.outputs:
            self.outputs.progress.close()
            save_weights(module, path)
        learner = self.learner
        lines = [learner.breakdown.summary(steps, learner.options.compress)] if steps else []
        if self.trace:
            lines.append(f"Trace, for https://ui.perfetto.dev: {self.trace.write()}")
        if self.best.out_of_patience:
            epochs = counted(self.learner.options.patience or 0, "epoch")
            lines.append(f"Stopped early: the validation loss had not fallen for {epochs}.")
        self.session.world.barrier("saved")
        return [*lines, f"Trained {steps} steps in {seconds:.1f} s. Weights: {path}"]

    def _conclude(self, lines: list[str], results: dict[str, Evaluation]) -> None:
        """Evaluate the best weights, write the page and print the results.

        This leaves the best weights in the model, so no checkpoint may be saved afterwards.
        """
        run_dir = self.session.run_dir
        weights = "Final weights"
        if self.best.exists:
            best_epoch = self.best.restore(self.learner.model.module)
            weights = f"Best weights, of epoch {best_epoch}"
            results = {split: self.learner.evaluate(each) for split, each in self.held_out.items()}
            lines.append(f"{weights}: {self.best.path}")
        if outputs := self.outputs:
            if outputs.events:
                outputs.events.close()
            lines += [f"  {SPLITS[split]:12}{result}" for split, result in results.items()]
            page = render_page(
                run_dir,
                header=outputs.header,
                rows=outputs.metrics.rows(),
                weights=weights,
                results=results,
                labels=outputs.labels,
            )
            with writing_to(run_dir):
                write_text(run_dir / PAGE_NAME, page, shared=True)
            outputs.progress.say("\n".join([*lines, f"Curves: {run_dir / PAGE_NAME}"]))
        self.session.world.barrier("concluded")
