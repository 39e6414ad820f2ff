"""Everything before the first step. Bad input ends here, in one message."""

from dataclasses import replace
from functools import partial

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
from ddp.train import fitting, pretrained, probing, user_code
from ddp.train.best import Best
from ddp.train.data.datasets import Source
from ddp.train.data.inputs import tensors_of
from ddp.train.data.sources import make_loader, open_source, with_validation
from ddp.train.data.survey import Survey, survey, take_examples
from ddp.train.header import as_text, header
from ddp.train.initial_weights import Taken, initialise_from
from ddp.train.learner import Learner
from ddp.train.loop import Outputs, Training
from ddp.train.losses import Losses
from ddp.train.objective import Objective
from ddp.train.options import DEFAULT_LR, DEFAULT_WEIGHT_DECAY, Options
from ddp.train.output import run_folder
from ddp.train.output.breakdown import Breakdown
from ddp.train.output.events import Events, require_tensorboard
from ddp.train.output.progress import Progress
from ddp.train.output.trace import Trace
from ddp.train.recipe import Recipe
from ddp.train.recipe_formats import FORMAT, RECIPE_NAME
from ddp.train.resuming import open_run
from ddp.train.schedule import Schedule
from ddp_launch.settings import is_restart
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.report.storage import shelved_reports
from ddp_watchdog.system.files import write_json


def prepare(session: Session, options: Options) -> Training:
    world, built_in = session.world, options.built_in
    session.limit_threads()
    with together(world, "run folder"):
        device = choose_device(options.device, session.local_rank)
        if session.rank == 0:
            run_folder.require_usable(session.run_dir, options.resumes)
            if options.tensorboard:
                require_tensorboard()

    library = choice.library_for(world, device)  # now, so that a failure comes early
    source, facts = _open_data(session, options)
    reading, taken = source.description.reading, Taken([], [])
    user_code.seed_all(options.seed)  # the survey drew a number of values that depends on the rank
    with together(world, "model"):
        schedule = _schedule(options, facts.train_size)
        if options.inject:
            options.inject.check(session.size, schedule.steps)
        lone = _has_lone_sample(options, facts.train_size, session.size)
        module, objective, padding_id, notes = fitting.make_model(options, facts, reading, lone)
        source = _as_fitted(source, padding_id, notes)
        facts = replace(facts, examples=replace(facts.examples, collate=source.collate))
        _check_own_loss(session, options, module, objective, facts)
        if options.init_from and session.rank == 0:  # wrapping sends them to the rest
            taken = initialise_from(module, options.init_from)
        if isinstance(objective.function, nn.Module):
            objective.function.to(device)
    model = DistributedDataParallel(
        module.to(device),
        bucket_cap_mb=options.bucket_cap_mb or DEFAULT_CAP_MB,
        compress=options.compress,
        compress_rank=options.compress_rank,
    )
    # The user's own model might edit its weights in place, which shared weights do not allow.
    kind = ScatteringOptimizer if library else HostShardedOptimizer
    optimizer = _optimizer(kind, model, options, share_weights=built_in and not library)
    if isinstance(optimizer, ScatteringOptimizer):
        optimizer.scatter_gradients()
    learner = Learner(world, model, optimizer, objective, options, device, Breakdown(world))
    user_code.seed_all(options.seed + session.rank)  # dropout must not repeat itself across ranks

    train_loader = make_loader(source, "train", options.samples_per_step, options)
    held_out = {
        split: make_loader(source, split, options.batch_size, options)
        for split in source.splits
        if split != "train"
    }
    saver, metrics = open_run(session, learner, schedule, source, train_loader, held_out)
    saver.before_copy = (losses := Losses(world, device)).catch_up
    best, outputs = Best(world, session.run_dir, options.patience), None
    if "val" in held_out:
        best.recall(row for row in metrics.rows() if row["split"] == "val")
    if session.rank == 0:
        rows = header(session, learner, source, facts, schedule, saver, taken.head)
        print(as_text(rows), flush=True)
        with run_folder.writing_to(session.run_dir):
            _store_recipe(session, learner, source, facts)
            events = Events(session.run_dir, saver.step) if options.tensorboard else None
        progress = Progress(saver.step, schedule.steps, session.journal)
        outputs = Outputs(metrics, progress, events, rows, reading.labels)
    if facts.whole_floats:
        session.warn(
            "the targets are whole floats. For classification, save them as integers, or pass "
            "--task classification or multilabel."
        )
    for side in () if saver.step else taken.rescaled:
        session.warn(
            f"--init-from: this data's {side}s are on another scale than those weights knew, "
            "so the model standardises them with scales measured afresh."
        )
    drill = options.inject
    if drill and (
        is_restart() or world.exchange(bool(shelved_reports(session.run_dir)), "drill")[0]
    ):
        drill = None
    return Training(
        session,
        learner,
        schedule,
        train_loader,
        held_out,
        partial(setattr, source.train, "epoch") if options.augment else lambda _: None,
        best,
        options.most_epochs,
        drill,
        saver,
        losses,
        outputs,
        Trace(session) if options.trace else None,
    )


def _open_data(session: Session, options: Options) -> tuple[Source, Survey]:
    user_code.seed_all(
        options.seed
    )  # alike on every rank, so that a random split of the data is too
    source = open_source(session, options)
    if not options.steps and not hasattr(source.train, "__len__"):
        session.warn("reading the training stream to count it. If it is endless, give --steps.")
    with undisturbed(source.splits):  # how many samples it reads depends on the time they take
        facts = survey(session, source, options)
    if options.val_fraction and not source.description.task:  # or the reader has split it
        source = with_validation(session, source, facts.task, options)
        user_code.seed_all(options.seed)
        facts = replace(facts, examples=take_examples(source), train_size=len(source.train))
    if options.patience and "val" not in source.splits:
        raise AgreedError(
            "--patience follows the validation loss, and there is no validation set.\n"
            "Hold one out with --val-fraction 0.1."
        )
    return source, facts


def _as_fitted(source: Source, padding_id: int, notes: dict[str, str]) -> Source:
    found = source.description
    reading = replace(found.reading, padding_id=padding_id)
    return replace(
        source,
        collate=replace(source.collate, padding_id=padding_id),
        description=replace(found, reading=reading, notes=found.notes | notes),
    )


def _check_own_loss(
    session: Session, options: Options, module: nn.Module, objective: Objective, facts: Survey
) -> None:
    if not (objective.function or objective.from_model):
        return
    whole_batches = session.size * options.accumulate == 1
    if probing.loss_is_a_mean(module, objective, facts.examples) or whole_batches:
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
    options, objective, inputs = learner.options, learner.objective, facts.examples.batch(1)[0]
    first, reading = tensors_of(inputs)[0], source.description.reading
    shape = tuple(first.shape[1:]) if inputs is first and not source.collate.own else ()
    model, pixels = user_code.absolute(options.model), first.dtype == torch.uint8
    stored = Recipe(
        FORMAT, model, reading, objective.present, objective.task, shape, pixels, options.seed
    )
    write_json(session.run_dir / RECIPE_NAME, stored, shared=True)
    if options.pretrained:
        module, has_best = learner.model.module, "val" in source.splits
        pretrained.save_beside_weights(options.pretrained, module, session.run_dir, has_best)


def _schedule(options: Options, train_size: int | None) -> Schedule:
    limits = [options.steps] if options.steps else []
    if options.most_epochs and train_size:
        limits.append(options.most_epochs * -(-train_size // options.samples_per_step))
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
    for global_size in {min(full, train_size), train_size % full} if train_size else {full}:
        for rank in (0, ranks - 1):
            share = share_of(global_size, rank, ranks)
            if 0 < share.stop - share.start < 2 * options.accumulate:
                return True
    return False


def _optimizer(
    kind: type[ShardedOptimizer], model: nn.Module, options: Options, share_weights: bool
) -> ShardedOptimizer:
    decay = options.weight_decay
    decay = DEFAULT_WEIGHT_DECAY[options.optimizer] if decay is None else decay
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
