"""Does everything before the first step. Bad input ends the job here, with one message."""

import math
from dataclasses import replace

import torch
from torch import nn

from ddp.comm.core.agreement import AgreedError, together
from ddp.comm.paths import choice
from ddp.comm.paths.devices import choose_device
from ddp.data.batches import share_of
from ddp.data.generators import undisturbed
from ddp.session import Session
from ddp.sync.buckets import DEFAULT_CAP_MB
from ddp.sync.sharded import HostShardedOptimizer, ShardedOptimizer
from ddp.sync.slice_gradients import ScatteringOptimizer
from ddp.sync.wrapper import DistributedDataParallel
from ddp.train.common import user_code
from ddp.train.common.drill import Drill
from ddp.train.common.options import DEFAULT_LR, DEFAULT_WEIGHT_DECAY, Options
from ddp.train.common.recipe_formats import FORMAT, RECIPE_NAME
from ddp.train.data.datasets import Source
from ddp.train.data.inputs import tensors_of
from ddp.train.data.sources import make_loader, open_source, with_validation
from ddp.train.data.survey import Survey, survey, take_examples
from ddp.train.model import probing
from ddp.train.output import pretrained_files, run_folder
from ddp.train.output.breakdown import Breakdown
from ddp.train.output.events import Events, require_tensorboard
from ddp.train.output.progress import Progress
from ddp.train.output.recipe import Recipe
from ddp.train.output.trace import Trace
from ddp.train.run import fitting
from ddp.train.run.best import Best
from ddp.train.run.fitting import Fitted
from ddp.train.run.header import as_text, header
from ddp.train.run.initial_weights import NotLoaded, initialise_from
from ddp.train.run.learner import Learner
from ddp.train.run.loop import Outputs, Training
from ddp.train.run.losses import Losses
from ddp.train.run.resuming import open_run
from ddp.train.run.schedule import Schedule
from ddp_watchdog.launch.settings import is_restart
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.run_folder import REPORT_NAME
from ddp_watchdog.report.storage import shelves
from ddp_watchdog.system.records import write_json


def prepare(session: Session, options: Options) -> Training:
    """Collective. Open the data, make the model, resume if asked, and return the run."""
    world = session.world
    session.limit_threads()
    with together(world, "run folder"):
        device = choose_device(options.device, session.local_rank)
        if session.rank == 0:
            run_folder.require_usable(session.run_dir, options.resumes)
            if options.tensorboard:
                require_tensorboard()

    # Start NCCL or Gloo before the data is read, so that a failure comes early.
    uses_library = bool(choice.library_for(world, device))
    source, facts = _open_data(session, options)
    not_loaded = NotLoaded(head=[], rescaled=[])
    user_code.seed_all(options.seed)  # the survey drew a number of values that depends on the rank
    with together(world, "model"):
        schedule = _schedule(options, facts.train_size)
        if options.inject:
            options.inject.check(session.size, schedule.steps)
        lone = _has_lone_sample(options, facts.train_size, session.size)
        fitted = fitting.make_model(options, facts, source.description.reading, lone)
        source = _as_fitted(source, fitted)
        facts = replace(facts, examples=replace(facts.examples, collate=source.collate))
        _check_own_loss(session, options, fitted, facts)
        if options.init_from and session.rank == 0:  # the wrapper sends them to the other ranks
            not_loaded = initialise_from(fitted.model, options.init_from)
        if isinstance(fitted.objective.function, nn.Module):
            fitted.objective.function.to(device)
    learner = _make_learner(session, options, fitted, device, uses_library)
    user_code.seed_all(options.seed + session.rank)  # dropout must not repeat itself across ranks

    train_loader = make_loader(source, "train", options.samples_per_step, options)
    held_out = {
        split: make_loader(source, split, options.batch_size, options)
        for split in source.splits
        if split != "train"
    }
    saver, metrics = open_run(
        session,
        learner=learner,
        schedule=schedule,
        source=source,
        loader=train_loader,
        held_out=held_out,
    )
    losses = Losses(world, device)
    saver.before_copy = losses.catch_up  # so that no state is saved after a NaN loss
    best = Best(world, session.run_dir, options.patience)
    if "val" in held_out:
        best.replay(row for row in metrics.rows() if row["split"] == "val")
    outputs = None
    if session.rank == 0:
        rows = header(
            session,
            learner=learner,
            source=source,
            facts=facts,
            schedule=schedule,
            saver=saver,
            left_out=not_loaded.head,
        )
        print(as_text(rows), flush=True)
        with run_folder.writing_to(session.run_dir):
            _store_recipe(session, learner, source, facts)
            events = Events(session.run_dir, saver.step) if options.tensorboard else None
        outputs = Outputs(
            metrics=metrics,
            progress=Progress(saver.step, schedule.steps, session.journal),
            events=events,
            header=rows,
            labels=source.description.reading.labels,
        )
    _warn_about_data(session, facts, rescaled=[] if saver.step else not_loaded.rescaled)

    def begin_epoch(epoch: int) -> None:
        if options.augment:  # the random crops and flips depend on the epoch
            source.train.epoch = epoch

    return Training(
        session=session,
        learner=learner,
        schedule=schedule,
        train_loader=train_loader,
        held_out=held_out,
        begin_epoch=begin_epoch,
        best=best,
        most_epochs=options.most_epochs,
        drill=_drill_of_this_attempt(session, options),
        saver=saver,
        losses=losses,
        outputs=outputs,
        trace=Trace(session) if options.trace else None,
    )


def _make_learner(
    session: Session, options: Options, fitted: Fitted, device: torch.device, uses_library: bool
) -> Learner:
    """Collective. Wrap the model, and make its sharded optimizer."""
    model = DistributedDataParallel(
        fitted.model.to(device),
        bucket_cap_mb=options.bucket_cap_mb or DEFAULT_CAP_MB,
        compress=options.compress,
        compress_rank=options.compress_rank,
    )
    kind = ScatteringOptimizer if uses_library else HostShardedOptimizer
    # The user's own model might edit its weights in place, which shared weights do not allow.
    share_weights = options.built_in and not uses_library
    optimizer = _optimizer(kind, model, options, share_weights)
    if isinstance(optimizer, ScatteringOptimizer):
        optimizer.scatter_gradients()
    return Learner(
        world=session.world,
        model=model,
        optimizer=optimizer,
        objective=fitted.objective,
        options=options,
        device=device,
        breakdown=Breakdown(session.world),
    )


def _warn_about_data(session: Session, facts: Survey, rescaled: list[str]) -> None:
    if facts.whole_floats:
        session.warn(
            "the targets are whole floats. For classification, save them as integers, or pass "
            "--task classification or multilabel."
        )
    for side in rescaled:
        session.warn(
            f"--init-from: this data's {side}s are on another scale than those weights knew, "
            "so the model standardises them with scales measured afresh."
        )


def _drill_of_this_attempt(session: Session, options: Options) -> Drill | None:
    """Collective. Return the fault to inject, unless an earlier attempt has already failed."""
    if not options.inject or is_restart():
        return None
    reports = (shelf / REPORT_NAME for shelf in shelves(session.run_dir))
    has_failed = session.world.exchange(any(path.exists() for path in reports), "drill")[0]
    return None if has_failed else options.inject


def _open_data(session: Session, options: Options) -> tuple[Source, Survey]:
    # Every rank takes the same seed, so that a random split of the data is the same on all.
    user_code.seed_all(options.seed)
    source = open_source(session, options)
    if not options.steps and not hasattr(source.train, "__len__"):
        session.warn("reading the training stream to count it. If it is endless, give --steps.")
    # The survey reads as many samples as it has time for, which must not affect the training.
    with undisturbed(source.splits):
        facts = survey(session, source, options)
    # A reader that knows the task has held out the validation set itself.
    if options.val_fraction and not source.description.task:
        source = with_validation(session, source, facts.task, options)
        user_code.seed_all(options.seed)
        facts = replace(facts, examples=take_examples(source), train_size=len(source.train))
    if options.patience and "val" not in source.splits:
        raise AgreedError(
            "--patience follows the validation loss, and there is no validation set.\n"
            "Hold one out with --val-fraction 0.1."
        )
    return source, facts


def _as_fitted(source: Source, fitted: Fitted) -> Source:
    """Give the source the pad id that suits the model, and the model's notes for the header."""
    description = source.description
    reading = replace(description.reading, padding_id=fitted.padding_id)
    return replace(
        source,
        collate=replace(source.collate, padding_id=fitted.padding_id),
        description=replace(description, reading=reading, notes=description.notes | fitted.notes),
    )


def _check_own_loss(session: Session, options: Options, fitted: Fitted, facts: Survey) -> None:
    """Refuse a loss of the user's whose value would depend on how a batch is divided."""
    objective = fitted.objective
    if not (objective.function or objective.from_model):
        return
    whole_batches = session.size * options.accumulate == 1
    if probing.loss_is_a_mean(fitted.model, objective, facts.examples) or whole_batches:
        return
    problem = "is no plain mean over the samples, so its value depends on how a batch is divided"
    if objective.function:
        raise UsageError(
            f"--loss: {options.loss} {problem}.\nReturn a loss for each sample, as with "
            'reduction="none", and see that the outputs and targets have the shapes it expects.'
        )
    raise UsageError(
        f"--model: the loss that {options.model} returns {problem}.\nReturn a dict whose `loss` "
        "has a value for each sample, or their mean; or train on one rank, without --accumulate."
    )


def _store_recipe(session: Session, learner: Learner, source: Source, facts: Survey) -> None:
    """Write what `ddp predict` needs beside the weights."""
    options = learner.options
    inputs, _ = facts.examples.batch(1)
    first = tensors_of(inputs)[0]
    has_fixed_shape = isinstance(inputs, torch.Tensor) and not source.collate.own
    recipe = Recipe(
        format=FORMAT,
        model=user_code.absolute(options.model),
        reading=source.description.reading,
        presentation=learner.objective.presentation,
        task=learner.objective.task,
        input_shape=tuple(first.shape[1:]) if has_fixed_shape else (),
        pixels=first.dtype == torch.uint8,
        seed=options.seed,
    )
    write_json(session.run_dir / RECIPE_NAME, recipe, shared=True)
    if options.pretrained:
        pretrained_files.save_beside_weights(
            options.pretrained,
            learner.model.module,
            session.run_dir,
            has_best="val" in source.splits,
        )


def _schedule(options: Options, train_size: int | None) -> Schedule:
    limits = [options.steps] if options.steps else []
    if options.most_epochs and train_size:
        limits.append(options.most_epochs * math.ceil(train_size / options.samples_per_step))
    steps = min(limits)
    warmup = steps // 20 if options.warmup_steps is None else options.warmup_steps
    if warmup > steps:
        raise UsageError(
            f"--warmup-steps is {warmup}, but the run has only {steps} steps.\n"
            "Shorten the warm-up, or train for longer."
        )
    peak = options.lr or DEFAULT_LR[options.optimizer]
    return Schedule(peak, steps, warmup, cosine=options.schedule == "cosine")


def _has_lone_sample(options: Options, train_size: int | None, ranks: int) -> bool:
    """Whether some forward pass of an epoch gets exactly one sample."""
    full = options.samples_per_step
    first_and_last_batch = {min(full, train_size), train_size % full} if train_size else {full}
    for global_size in first_and_last_batch:
        for rank in (0, ranks - 1):  # these have the largest and the smallest share
            share = share_of(global_size, rank, ranks)
            if 0 < share.stop - share.start < 2 * options.accumulate:
                return True
    return False


def _optimizer(
    kind: type[ShardedOptimizer], model: nn.Module, options: Options, share_weights: bool
) -> ShardedOptimizer:
    decay = options.weight_decay
    if decay is None:
        decay = DEFAULT_WEIGHT_DECAY[options.optimizer]
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if options.optimizer == "sgd":
        return kind(
            model,
            torch.optim.SGD,
            share_weights,
            params=trainable,
            weight_decay=decay,
            momentum=0.9,
        )
    fused = all(parameter.is_floating_point() for parameter in trainable)
    return kind(
        model, torch.optim.AdamW, share_weights, params=trainable, weight_decay=decay, fused=fused
    )
