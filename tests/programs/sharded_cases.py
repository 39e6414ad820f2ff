"""Seeded properties: the sharded optimizer's weights equal the plain optimizer's."""

import copy
import io
import random

import pytest
import torch
from torch import nn, optim

import ddp
from cases import run_cases
from ddp.sync.sharded import _ELEMENTWISE
from twins import (
    assert_close,
    assert_same_weights,
    backward_both,
    comm,
    mlp,
    on_both_paths,
    shares,
    square_loss,
    wrap,
)


def doubles():
    # Adam divides by a gradient's size, which in float32 would magnify mere rounding.
    return [x.double() for x in shares()]


def double_loss(model, x, rank):
    return model(x).square().mean()


def twins(kind=optim.AdamW, groups=lambda model: model.parameters(), plain=None, **options):
    plain = mlp().double() if plain is None else plain
    wrapped = wrap(plain)
    share = random.random() < 0.5
    sharded = ddp.ShardedOptimizer(wrapped, kind, share, params=groups(wrapped.module), **options)
    return plain, wrapped, [kind(groups(plain), **options), sharded]


def train(plain, wrapped, optimizers, after=(), batch=doubles, loss=double_loss, tolerance=1e-8):
    """The default is for float64, whose 1e-16 Adam may magnify by 1 over its `eps` of 1e-8."""
    for _ in range(3):
        backward_both(plain, wrapped, batch(), loss)
        set_to_none = random.random() < 0.5
        for model, optimizer in zip((plain, wrapped), optimizers, strict=True):
            if not any(p.grad is not None and p.grad.is_sparse for p in model.parameters()):
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        for scheduler in after:
            scheduler.step()
    assert_same_weights(plain, wrapped, tolerance)


def assert_same_state(plain_optimizer, sharded):
    expected, actual = plain_optimizer.state_dict(), sharded.state_dict()
    assert actual["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(actual["state"], expected["state"])


def case_every_supported_optimizer():
    for kind in _ELEMENTWISE:
        plain, wrapped, optimizers = twins(kind, lr=0.01)
        train(plain, wrapped, optimizers)
        assert_same_state(*optimizers)


def case_optimizer_options():
    train(*twins(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1))
    train(*twins(optim.AdamW, lr=0.01, fused=True))
    train(*twins(optim.Adam, lr=0.01, amsgrad=True, foreach=True))


def case_state_is_divided():
    plain, wrapped, optimizers = twins(plain=mlp(6, 100, 100, 2).double())
    train(plain, wrapped, optimizers)
    mine = sum(state["exp_avg"].numel() for state in optimizers[1]._inner.state.values())
    total = sum(parameter.numel() for parameter in plain.parameters())
    assert comm.allreduce(torch.tensor(mine)) == total
    assert mine <= total / comm.size + 200


def case_groups_and_schedulers():
    def groups(model):
        weights, biases = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
        return [{"params": weights, "weight_decay": 0.3}, {"params": biases, "lr": 0.002}]

    plain, wrapped, optimizers = twins(groups=groups, lr=0.01)
    cycles = [optim.lr_scheduler.OneCycleLR(o, [0.1, 0.03], total_steps=5) for o in optimizers]
    train(plain, wrapped, optimizers, cycles)


def case_unfrozen_and_added_later():
    plain = mlp(6, 20, 20, 2).double()
    plain[:3].requires_grad_(False)
    plain, wrapped, optimizers = twins(groups=lambda m: m[2:].parameters(), plain=plain)
    train(plain, wrapped, optimizers)
    for model, optimizer in zip((plain, wrapped.module), optimizers, strict=True):
        model.requires_grad_(True)
        optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.05})
    train(plain, wrapped, optimizers)


def case_unused_parameters_do_not_decay():
    plain = nn.ModuleList([mlp(), mlp(), mlp()]).double()
    plain, wrapped, optimizers = twins(plain=plain, lr=0.1, weight_decay=0.5)
    train(plain, wrapped.module, optimizers, loss=lambda m, x, r: double_loss(m[r % 2], x, r))
    assert_same_state(*optimizers)


def case_tied_weights_memory_formats_and_dtypes():
    plain = nn.ModuleList(nn.Conv2d(3, 3, 3, dtype=t) for t in (torch.float32, torch.float64) * 2)
    plain[2].weight = plain[0].weight
    plain.to(memory_format=torch.channels_last)
    plain, wrapped, optimizers = twins(optim.SGD, plain=plain, lr=0.1, momentum=0.5)

    def loss(layers, x, rank):
        return sum(square_loss(layer, x.to(layer.weight.dtype), rank) for layer in layers)

    # One of the layers is in float32, so that type's tolerance holds.
    train(plain, wrapped.module, optimizers, (), lambda: shares(3, 4, 4), loss, tolerance=2e-5)
    assert_same_state(*optimizers)


def case_half_precision_weights():
    for dtype in (torch.bfloat16, torch.float16):
        made = twins(optim.SGD, plain=mlp().to(dtype), lr=0.5)
        # bfloat16 rounds a weight by 2**-8 in each of three steps, and its gradient as much again.
        train(*made, batch=lambda d=dtype: [x.to(d) for x in shares()], tolerance=2e-2)


def case_sparse_gradients():
    made = twins(optim.SGD, plain=nn.Embedding(50, 4, sparse=True).double(), lr=0.1)
    train(*made, batch=lambda: shares(2, make=lambda *shape: torch.randint(50, shape)))


def case_loss_scaling_skips_the_same_steps():
    plain, wrapped, optimizers = twins(optim.SGD, plain=mlp(), lr=0.1, momentum=0.9)
    scalers = [torch.amp.GradScaler("cpu", init_scale=1024) for _ in optimizers]
    for step in range(4):

        def loss(model, x, rank, overflows=step == 1):
            value = square_loss(model, x, rank) * (torch.inf if overflows and rank == 0 else 1)
            return scalers[model is wrapped].scale(value)

        backward_both(plain, wrapped, shares(), loss)
        for scaler, optimizer in zip(scalers, optimizers, strict=True):
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert [scaler.get_scale() for scaler in scalers] == [512, 512]
    assert_same_weights(plain, wrapped)


def case_state_moves_between_plain_and_sharded():
    plain, wrapped, optimizers = twins(optim.NAdam, lr=0.01)
    train(plain, wrapped, optimizers)
    saved = io.BytesIO()
    torch.save([optimizer.state_dict() for optimizer in optimizers], saved)
    saved.seek(0)
    plain, wrapped, optimizers = twins(optim.NAdam, plain=plain, lr=0.5)
    for optimizer, state in zip(optimizers, reversed(torch.load(saved)), strict=True):
        optimizer.load_state_dict(state)
    train(plain, wrapped, optimizers)
    assert_same_state(*optimizers)


def case_weights_loaded_or_reassigned_later():
    plain, wrapped, optimizers = twins(plain=mlp(6, 30, 2).double())
    state = mlp(6, 30, 2).double().state_dict()
    plain.load_state_dict(state), wrapped.module.load_state_dict(copy.deepcopy(state))
    train(plain, wrapped, optimizers)
    for parameter in [*plain.parameters(), *wrapped.parameters()]:
        parameter.data = parameter.data.clamp(-0.1, 0.1)
    train(plain, wrapped, optimizers)


def case_a_closure_is_run():
    plain, wrapped, optimizers = twins()
    x = doubles()[0]
    losses = [
        optimizer.step(lambda m=model: (loss := double_loss(m, x, 0), loss.backward())[0])
        for model, optimizer in zip((plain, wrapped), optimizers, strict=True)
    ]
    assert_close(*losses, "loss")
    assert_same_weights(plain, wrapped, 1e-8)


def case_what_would_be_inexact_is_refused():
    wrapped = wrap(mlp(6, 6, 6))
    for kind in (optim.LBFGS, optim.Adafactor, type("Mine", (optim.SGD,), {})):
        with pytest.raises(ddp.UsageError, match=kind.__name__):
            ddp.ShardedOptimizer(wrapped, kind)
    with pytest.raises(ddp.UsageError, match="not averaged"):
        ddp.ShardedOptimizer(mlp(), optim.SGD)

    optimizer = ddp.ShardedOptimizer(wrapped, optim.SGD)
    wrapped.double()(torch.ones(1, 6).double()).sum().backward()
    with pytest.raises(ddp.UsageError, match="converted"):
        optimizer.step()

    wrapped.module[2].weight.data = wrapped.module[0].weight.data
    with pytest.raises(ddp.UsageError, match="share memory"):
        ddp.ShardedOptimizer(wrapped, optim.SGD)


if __name__ == "__main__":
    run_cases(globals(), on_both_paths())
