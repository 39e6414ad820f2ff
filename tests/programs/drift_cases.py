"""Mistakes that would give a wrong model in silence, and healthy programs that look like them.

It runs on three ranks, and rank 1 makes the mistakes.
"""

import collections
import contextlib
import copy
import gc
import itertools
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ddp
import ddp.horovod as hvd
from cases import run_cases
from ddp.session import current_session
from ddp.sync.drift.check import ReplicaCheck
from generated_programs import INTERFACES, Program, distribute

comm = ddp.init()
hvd.init()
ddp.torch_backend.init_process_group()
ODD = comm.rank == 1


@contextlib.contextmanager
def warnings_of(*patterns):
    """Requires these warnings and no others, of every rank."""
    job, said = current_session().world.job, {}
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((job, "warn"), (job.late_checks, "_warn")):
            patch.setattr(owner, name, lambda message, *_: said.setdefault(message))
        yield
    assert len(said) == len(patterns), said
    assert all(pattern in message for pattern, message in zip(patterns, said, strict=True)), said


@contextlib.contextmanager
def diverging(words):
    with pytest.raises(ddp.MismatchError, match=words) as caught:
        yield
    assert caught.value.culprits == (1,)


def prepared(interface, module=None, **options):
    torch.manual_seed(0)
    module = module or nn.Linear(3, 2)
    return distribute(interface, module, torch.optim.SGD, {"lr": 0.1}, **options)


def train(model, optimizer, steps=9, loss=torch.sum):
    torch.manual_seed(comm.rank)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model(torch.randn(4, 3))).backward()
        optimizer.step()


def case_generated_programs_equal_one_process_with_no_warning():
    for seed, interface in itertools.product(range(12), INTERFACES):
        with warnings_of():
            Program(seed, interface).check_against_one_process(comm)


def case_generated_programs_with_a_fault_name_its_rank():
    for seed, interface in itertools.product(range(100, 108), ("wrapper", "horovod", "torch")):
        fault = random.Random(f"{seed}{interface}").choice(["rate", "clip", "weight", "no step"])
        with diverging("differs between replicas"):
            Program(seed, interface).train(comm, fault if ODD else None, steps=18)


def case_a_model_may_be_collected_while_its_check_is_closed_or_listed():
    for interface in ("wrapper", "horovod", "torch"):
        gc.collect()
        before = list(ReplicaCheck.active)
        models = [prepared(interface) for _ in range(3)]
        checks = [check for check in ReplicaCheck.active if check not in before]

        def collect_the_first(*_, models=models):
            del models[0]
            gc.collect()

        with mock.patch.object(checks[0]._last, "settle", side_effect=collect_the_first) as settle:
            checks[0].close()
        settle.assert_called_once()
        listed = []
        for check in ReplicaCheck.active:
            listed.append(check)
            if check is checks[1]:
                collect_the_first()
        assert listed == [*before, *checks[1:]]
        assert list(ReplicaCheck.active) == [*before, checks[2]]
        collect_the_first()


def case_the_cause_is_named():
    for interface in ("wrapper", "horovod", "torch"):
        model, optimizer = prepared(interface)
        optimizer.param_groups[0]["lr"] = 0.2 if ODD else 0.1
        with diverging("learning rate in group 0: rank 1 had 0.2; ranks 0 and 2 had 0.1"):
            train(model, optimizer, steps=2)


def case_horovod_without_a_broadcast():
    model, optimizer = prepared("horovod")
    model.bias.data += ODD
    with diverging("broadcast_parameters"):
        train(model, optimizer, steps=2)


def case_updates_by_hand_are_checked_and_the_gaps_grow():
    model = ddp.DistributedDataParallel(nn.Linear(3, 2))
    with diverging("bias differs.*\n.*after 64 backward"):
        for step in range(1, 70):
            model.zero_grad()
            model(torch.ones(1, 3)).sum().backward()
            model.module.bias.data -= model.module.bias.grad * (2 if ODD and step == 33 else 1)


def case_sharpness_aware_training_is_spared_even_if_it_leaves_rounding():
    model, optimizer = prepared("wrapper", nn.Linear(3, 50))
    torch.manual_seed(comm.rank)
    with warnings_of("differed by rounding"):
        for _ in range(20):
            inputs = torch.randn(4, 3)
            optimizer.zero_grad()
            with model.no_sync():
                model(inputs).square().mean().backward()
            moves = [(p.data, p.grad.clone()) for p in model.parameters()]
            for weights, move in moves:
                weights += move
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            for weights, move in moves:
                weights -= move
            optimizer.step()
    everyones = comm.allgather(model.module.weight.detach())
    torch.testing.assert_close(everyones[0], everyones[1])


def case_rounding_is_mended():
    model, optimizer = prepared("wrapper")
    model.module.weight.data *= 1 + 3e-7 * ODD
    with warnings_of("differed by rounding"):
        train(model, optimizer, steps=2)
    assert len(comm.allgather(model.module.weight.detach()).unique(dim=0)) == 1


def case_the_off_switch():
    model, optimizer = prepared("wrapper", check_replicas=False)
    optimizer.param_groups[0]["lr"] *= 1 + comm.rank
    with warnings_of():
        train(model, optimizer)


def case_no_checkpoint_is_made_of_replicas_that_differ():
    model, _ = prepared("wrapper")
    with diverging("before a checkpoint"), ddp.Checkpoints({"model": model}, folder="s") as saved:
        model.module.bias.data += ODD
        saved.save()


def case_a_parameter_outside_the_wrapper():
    for interface, averaged in itertools.product(("wrapper", "torch"), (True, False)):
        model, optimizer = prepared(interface)
        scale = nn.Parameter(torch.ones(2))
        optimizer.add_param_group({"params": [scale]})
        if averaged:
            scale.register_hook(lambda gradient: comm.allreduce(gradient.clone(), "mean"))
        with warnings_of(*["parameter 2 of the SGD that steps at drift_cases.py"] * (not averaged)):
            train(model, optimizer, loss=lambda output, scale=scale: (output * scale).sum())
        optimizer.param_groups.pop()


class Averages(nn.Linear):
    def __init__(self, reads):
        super().__init__(3, 3)
        self.reads, self.norm = reads, nn.BatchNorm1d(3)
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, inputs):
        self.mean.lerp_(inputs.mean(0), 0.1)
        return self.norm(super().forward(inputs - self.mean if self.reads else inputs))


def case_a_buffer_that_drifts_matters_only_if_training_reads_it():
    for reads in (True, False):
        with warnings_of(*["buffer mean [3] of Averages differs"] * reads):
            train(*prepared("wrapper", Averages(reads)))


def case_a_skipped_backward():
    for interface, together in itertools.product(("wrapper", "horovod", "torch"), (True, False)):
        model, optimizer = prepared(interface)
        with warnings_of(*["rank 1 began 1 more step than the others"] * (not together)):
            for step in range(9 + (ODD and not together)):
                optimizer.zero_grad()
                loss, skips = model(torch.ones(1, 3)).sum(), ODD and step == 2
                if comm.any(skips) if together else skips:
                    continue
                loss.backward()
                optimizer.step()


def case_reductions_in_another_order():
    group = dist.new_group()

    def loss():
        dist.all_reduce(torch.ones(1), group=group)

    def accuracy():
        dist.all_reduce(torch.ones(1), group=group)

    with warnings_of():  # each rank always takes its own branch
        for _ in range(3):
            (loss if ODD else accuracy)()
    with warnings_of("rank 1 began at drift_cases.py"):
        for reduce in (loss, accuracy)[:: -1 if ODD else 1]:
            reduce()


class Files(torch.utils.data.Dataset):
    def __init__(self, names, hidden):
        self.names = dict(enumerate(names)) if hidden else names

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return int(self.names[index].rpartition("/")[2]) + torch.rand(())


def case_datasets_in_another_order():
    for hidden, unsorted in itertools.product((True, False), repeat=2):
        names = [f"/copy-{comm.rank}/{number}" for number in range(30)]
        loader = ddp.DataLoader(Files(names[:: -1 if ODD and unsorted else 1], hidden), 6)
        model, optimizer = prepared("wrapper")
        with warnings_of(*["another order, on rank 1"] * unsorted):
            for batch in loader:
                model(batch.data[:, None].expand(-1, 3)).sum().backward()
                optimizer.step()


def case_a_stream_that_is_already_divided_by_rank():
    class Numbers(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (n + torch.rand(3) for n in range(100 * (ODD and divided), 1000))

    for divided, workers in itertools.product((True, False), (0, 1)):
        model, optimizer = prepared("wrapper")
        with warnings_of(*["other samples, or another order, on rank 1"] * divided):
            for batch in itertools.islice(ddp.DataLoader(Numbers(), 6, num_workers=workers), 5):
                model(batch.data).mean().backward()
                optimizer.step()


def case_each_rank_augments_in_its_own_way_and_the_programs_generator_is_untouched():
    torch.manual_seed(0)
    before = torch.get_rng_state()
    noise = torch.cat([batch.data for batch in ddp.DataLoader(Files(["/0"] * 12, False), 6)])
    assert len(comm.allgather(noise).unique()) == 12
    assert torch.equal(torch.get_rng_state(), before)


def case_gradients_flow_through_allgather():
    torch.manual_seed(0)
    inputs, plain = torch.randn(6, 3), nn.Linear(3, 2)
    model = ddp.DistributedDataParallel(copy.deepcopy(plain))
    (plain(inputs) @ plain(inputs).t()).logsumexp(1).mean().backward()
    own = model(inputs.chunk(3)[comm.rank])
    (own @ comm.allgather(own).flatten(0, 1).t()).logsumexp(1).mean().backward()
    torch.testing.assert_close(model.module.weight.grad, plain.weight.grad)


def halve_momentum(optimizer):
    for state in optimizer.state.values():
        state["exp_avg"].mul_(0.5)
        state["exp_avg_sq"] = state["exp_avg_sq"] * 2


def case_edits_to_a_sharded_optimizers_state_count():
    edits = [
        lambda optimizer: optimizer.state.clear(),
        lambda optimizer: optimizer.state.pop(optimizer.param_groups[0]["params"][0], None),
        lambda optimizer: setattr(optimizer, "state", collections.defaultdict(dict)),
        halve_momentum,
    ]
    for edit in edits:
        torch.manual_seed(0)
        plain, inputs = nn.Linear(30, 30), torch.randn(4, 30)
        model = ddp.DistributedDataParallel(copy.deepcopy(plain))
        sharded = ddp.ShardedOptimizer(model, torch.optim.Adam, lr=0.1, eps=0.1)
        for net, optimizer in (
            (plain, torch.optim.Adam(plain.parameters(), 0.1, eps=0.1)),
            (model, sharded),
        ):
            for step in range(4):
                if step == 2:
                    edit(optimizer)
                optimizer.zero_grad()
                net(inputs).square().mean().backward()
                optimizer.step()
        torch.testing.assert_close(model.module.weight, plain.weight)
    with pytest.raises(ddp.UsageError, match="ShardedOptimizer holds only a flat slice"):
        sharded.state[model.module.weight]["exp_avg"][0] = 0
    sharded.param_groups[0]["params"].pop()
    with pytest.raises(ddp.UsageError, match="param_groups were edited"):
        sharded.step()


if __name__ == "__main__":
    run_cases(globals())
