"""Small training programs, made from a seed, that can run on any interface or in one process."""

import contextlib
import copy
import random

import torch
from torch import nn, optim

import ddp
import ddp.horovod as hvd

INTERFACES = ("wrapper", "sharded", "horovod", "torch")
_OPTIMIZERS = [
    (optim.SGD, {"lr": 0.05}),
    (optim.SGD, {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}),
    (optim.Adam, {"lr": 0.05, "eps": 0.01}),
    (optim.AdamW, {"lr": 0.05, "eps": 0.01, "amsgrad": True}),
    (optim.RMSprop, {"lr": 0.01, "eps": 0.01}),
    (optim.Adagrad, {"lr": 0.05, "eps": 0.01}),
]


def distribute(interface, module, kind, options, passes=1, **wrapping):
    """Returns what to call, and its optimizer."""
    if interface == "horovod":
        plain = kind(module.parameters(), **options)
        return module, hvd.DistributedOptimizer(plain, backward_passes_per_step=passes)
    if interface == "torch":
        model = nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)
    else:
        model = ddp.DistributedDataParallel(module, **wrapping) if interface else module
    if interface == "sharded":
        return model, ddp.ShardedOptimizer(model, kind, **options)
    return model, kind(model.parameters(), **options)


class Net(nn.Module):
    def __init__(self, chance, may_leave_out):
        super().__init__()
        width = self.width = chance.choice([2, 7, 40])
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(chance.randint(3, 5)))
        if chance.random() < 0.5:
            self.layers[1].weight = self.layers[0].weight
        if chance.random() < 0.5:
            self.layers[chance.randrange(2)].requires_grad_(False)
        self.unused = 1 if may_leave_out and chance.random() < 0.5 else None

    def forward(self, values):
        for index, layer in enumerate(self.layers):
            values = values if index == self.unused else layer(values).tanh()
        return values


class Program:
    def __init__(self, seed, interface):
        chance = random.Random(seed)
        torch.manual_seed(seed)
        self.seed, self.interface = seed, interface
        # Horovod gives an unused parameter a gradient of zeros, where one process gives it none.
        self.net = Net(chance, may_leave_out=interface != "horovod").double()
        self.kind, self.options = chance.choice(_OPTIMIZERS)
        self.passes, self.cap_mb = chance.randint(1, 3), chance.choice([1e-4, 4])
        self.shares = [chance.randint(1, 4) for _ in range(3)]
        self.fault_step = chance.randrange(8)

    def train(self, comm, fault=None, steps=6):
        """In one process if `comm` is None."""
        net, data = copy.deepcopy(self.net), torch.Generator().manual_seed(self.seed)
        model, optimizer = distribute(
            comm and self.interface,
            net,
            self.kind,
            self.options,
            self.passes,
            bucket_cap_mb=self.cap_mb,
        )
        schedule, last = optim.lr_scheduler.StepLR(optimizer, 2, 0.9), net.layers[-1]
        for step in range(steps):
            optimizer.zero_grad()
            for left in reversed(range(self.passes)):
                rows = torch.randn(sum(self.shares), net.width, generator=data).double()
                mine = rows.split(self.shares)[comm.rank] if comm else rows
                quiet = (
                    model.no_sync if left and hasattr(model, "no_sync") else contextlib.nullcontext
                )
                with quiet():
                    total = (model(mine) - mine).square().sum()
                    (total * (comm.size if comm else 1) / len(rows)).backward()
            horovod = hasattr(optimizer, "synchronize")
            if horovod:
                optimizer.synchronize()
            now = fault if step == self.fault_step else None
            if now == "rate":
                optimizer.param_groups[0]["lr"] *= 2
            elif now == "clip":
                nn.utils.clip_grad_value_(last.parameters(), 1e-9)
            elif now == "weight":
                last.weight.data[-1, -1] += 0.01
            with optimizer.skip_synchronize() if horovod else contextlib.nullcontext():
                if now != "no step":
                    optimizer.step()
            schedule.step()
        return net

    def check_against_one_process(self, comm):
        ours, expected = self.train(comm).state_dict(), self.train(None).state_dict()
        torch.testing.assert_close(ours, expected, msg=lambda text: f"{vars(self)}: {text}")
