"""Everything before the first step. Bad input ends here, in one message."""

import random

import numpy as np
import torch
from torch import nn

from ddp.comm import paths
from ddp.comm.agreement import together
from ddp.comm.gpus import choose_device
from ddp.data.batches import share_of
from ddp.session import Session
from ddp.sync.buckets import DEFAULT_CAP_MB
from ddp.sync.sharded import HostShardedOptimizer, ShardedOptimizer
from ddp.sync.slice_gradients import ScatteringOptimizer
from ddp.sync.wrapper import DistributedDataParallel
from ddp.train import fitting
from ddp.train.data.sources import make_loader, open_source
from ddp.train.data.survey import survey
from ddp.train.header import header
from ddp.train.learner import Learner
from ddp.train.loop import Outputs, Training
from ddp.train.losses import Losses
from ddp.train.options import BUILT_IN_MODELS, DEFAULT_LR, DEFAULT_WEIGHT_DECAY, Options
from ddp.train.output import run_folder
from ddp.train.output.breakdown import Breakdown
from ddp.train.output.progress import Progress
from ddp.train.output.trace import Trace
from ddp.train.output.weights import initialise_from
from ddp.train.resuming import open_run
from ddp.train.schedule import Schedule
from ddp_launch.settings import is_restart
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.report.storage import shelved_reports


def prepare(session: Session, options: Options) -> Training:
    world, built_in = session.world, options.model in BUILT_IN_MODELS
    session.limit_threads()
    with together(world, "run folder"):
        device = choose_device(options.device, session.local_rank)
        if session.rank == 0:
            run_folder.require_usable(session.run_dir, options.resumes)

    library = paths.library_for(world, device)  # now, so that a failure comes early
    _seed(options.seed)  # alike on every rank, so that a random split of the data is too
    source = open_source(session, options.data)
    if not options.steps and not hasattr(source.train, "__len__"):
        session.warn("reading the training stream to count it. If it is endless, give --steps.")
    facts = survey(
        session, source, built_in, count=not options.steps, tokens=options.model == "transformer"
    )

    _seed(options.seed)  # the survey drew a number of values that depends on the rank
    with together(world, "model"):
        schedule = _schedule(options, facts.train_size)
        if options.inject:
            options.inject.check(session.size, schedule.steps)
        if built_in:
            module, present = fitting.built_in_model(options.model, facts)
        else:
            lone = _has_lone_sample(options, facts.train_size, session.size)
            module, present = fitting.own_model(options.model, facts, lone)
        if options.init_from and session.rank == 0:  # wrapping sends them to the rest
            initialise_from(module, options.init_from)
    cap_mb = options.bucket_cap_mb or DEFAULT_CAP_MB
    model = DistributedDataParallel(
        module.to(device), bucket_cap_mb=cap_mb, compress=options.compress
    )
    # The user's own model might edit its weights in place, which shared weights do not allow.
    kind = ScatteringOptimizer if library else HostShardedOptimizer
    optimizer = _optimizer(kind, model, options, share_weights=built_in and not library)
    if isinstance(optimizer, ScatteringOptimizer):
        optimizer.scatter_gradients()
    learner = Learner(
        world, model, optimizer, facts.task, present, options, device, Breakdown(world)
    )
    _seed(options.seed + session.rank)  # dropout must not repeat itself across ranks

    common = {"seed": options.seed, "num_workers": options.workers}
    train_loader = make_loader(source.train, options.samples_per_step, **common)
    test_loader = None
    if source.test is not None:
        test_loader = make_loader(source.test, options.batch_size, shuffle=False, **common)
    saver, metrics = open_run(session, learner, schedule, source, train_loader)
    saver.before_copy = (losses := Losses(world, device)).catch_up

    outputs = None
    if session.rank == 0:
        print(header(session, learner, source, facts, schedule, saver), flush=True)
        outputs = Outputs(metrics, Progress(saver.step, schedule.steps, session.journal))
    if facts.whole_floats:
        session.warn("the targets are whole floats. For classification, save them as integers.")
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
        test_loader,
        options.most_epochs,
        drill,
        saver,
        losses,
        outputs,
        Trace(session) if options.trace else None,
    )


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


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
