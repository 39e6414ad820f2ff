"""Seeded properties: the wrapper's gradients equal those of one process."""

import copy
import gc
import random
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddp
from cases import run_cases
from ddp.session import current_session
from ddp.sync.reducer import Reducer
from twins import (
    assert_close,
    assert_same_gradients,
    backward_both,
    comm,
    mlp,
    on_both_paths,
    shares,
    square_loss,
    train_both,
    wrap,
)


class Custom(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def square_layers(count):
    return nn.ModuleList(mlp(6, 6) for _ in range(count))


def routed(model, x, route):
    for index in route:
        x = model.layers[index](x)
    return x


def case_plain_network():
    wrapped = train_both(mlp())
    buffer = wrapped._own_reducer.layout.buckets[0].buffer
    assert buffer.shared == (comm.size > 1 and current_session().world.job.may_share_memory)


def case_tensors_of_many_blocks():
    train_both(mlp(6, random.randint(500, 700), random.randint(600, 900), 2))


def large_square():
    return nn.Linear(520, 520)


def wide():
    return shares(520)


def case_large_gradients_are_written_in_place():
    plain = nn.Sequential(large_square(), nn.Tanh(), nn.Linear(520, 600, bias=False))
    wrapped, copied = wrap(plain), []
    for bucket in wrapped._own_reducer.layout.buckets:
        put = bucket.buffer.put
        bucket.buffer.put = lambda *arguments, put=put: (copied.append(1), put(*arguments))
    for batch in (wide(), shares(5, 520), [torch.randn(520, 520) for _ in range(comm.size)]):
        plain.zero_grad(), wrapped.zero_grad()
        backward_both(plain, wrapped, [x.requires_grad_() for x in batch])
        assert_same_gradients(plain, wrapped)
    assert not copied or torch.__version__ < "2.7"  # which hides what a node has saved
    by_copy = ddp.DistributedDataParallel(copy.deepcopy(plain), gradients_in_place=False)
    by_copy._own_reducer._lend = lambda _: pytest.fail("it was written in place")
    train_both(copy.deepcopy(plain), by_copy, wide)
    train_both(plain, wrapped, wide)
    for loss in (lambda m, x, _: m(x).sum(), lambda m, x, _: m(x).t().contiguous().square().mean()):
        train_both(nn.Sequential(large_square(), large_square()), None, wide, loss, steps=1)


def case_a_kept_gradient_holds_its_value():
    forms = lambda g: g, torch.Tensor.detach, lambda g: g.data, lambda g: g[:1], torch.Tensor.numpy
    plain = nn.Sequential(large_square(), nn.Tanh(), large_square(), nn.Linear(520, 2))
    for form in forms:
        wrapped, kept = wrap(plain), {plain: [], None: []}
        for _ in range(3):
            plain.zero_grad(), wrapped.zero_grad()
            backward_both(plain, wrapped, wide())
            assert_same_gradients(plain, wrapped)
            for model, key in ((plain, plain), (wrapped, None)):
                kept[key] += [form(p.grad) for p in [*model.parameters()][::2]]
        for actual, expected in zip(kept[None], kept[plain], strict=True):
            assert_close(torch.as_tensor(actual), torch.as_tensor(expected), "a kept gradient")


def case_a_kept_gradient_may_be_read_during_the_next_backward():
    def scaled_by_a_gradient(model, x, rank):
        return model(x @ kept[model is plain]).square().mean()

    plain = nn.Sequential(large_square(), large_square())
    wrapped = ddp.DistributedDataParallel(copy.deepcopy(plain), bucket_cap_mb=1e-5)
    backward_both(plain, wrapped, wide())
    kept = {True: plain[1].weight.grad, False: wrapped.module[1].weight.grad}
    plain.zero_grad(), wrapped.zero_grad()
    x, found = wide()[comm.rank], []
    for model in (plain, wrapped):
        scaled_by_a_gradient(model, x.requires_grad_(), comm.rank).backward()
        found.append(x.grad)
        x = x.detach()
    assert_close(found[1], found[0], "the gradient of the input")


def case_a_job_that_keeps_no_gradient_copies_none():
    wrapped = wrap(nn.Sequential(large_square(), nn.Linear(520, 2)))
    optimizer = ddp.ShardedOptimizer(wrapped, torch.optim.AdamW)
    slots = wrapped._own_reducer.layout.slots.values()
    for keeps, set_to_none in ((False, True), (False, False), (True, True), (False, True)):
        kept = [p.grad for p in wrapped.parameters() if keeps]
        optimizer.zero_grad(set_to_none=set_to_none)
        square_loss(wrapped, wide()[comm.rank], comm.rank).backward()
        assert {slot.holds(slot.parameter.grad) for slot in slots} == {not kept}
        nn.utils.clip_grad_norm_(wrapped.parameters(), 1)
        optimizer.step()


def case_a_large_weight_used_several_times():
    def twice(model, x):
        return model.layer(model.layer(x).tanh())

    def around_a_checkpoint(reentrant):
        def run(model, x):
            x = checkpoint(model.layer, model.layer(x).tanh(), use_reentrant=reentrant)
            return model.layer(x.tanh())

        return run

    def with_a_penalty(model, x, rank):
        return square_loss(model, x, rank) + sum(p.square().mean() for p in model.parameters())

    def checkpointed_first(model, x):
        return checkpoint(twice, model, x, use_reentrant=False)

    for forward in (
        twice,
        checkpointed_first,
        around_a_checkpoint(True),
        around_a_checkpoint(False),
    ):
        plain = Custom(forward, spare=nn.Linear(2, 2), layer=large_square())
        train_both(plain, None, wide, random.choice([square_loss, with_a_penalty]), steps=2)


def case_a_large_gradient_that_is_handed_out_is_not_the_buckets():
    plain = large_square()
    wrapped, batch, kept = wrap(plain), wide(), []
    (own,) = torch.autograd.grad(square_loss(plain, batch[comm.rank], 0), plain.weight)
    kept += torch.autograd.grad(square_loss(wrapped, batch[comm.rank], 0), wrapped.module.weight)
    hook = wrapped.module.weight.register_hook(kept.append)
    backward_both(plain, wrapped, batch)
    hook.remove()
    train_both(plain, wrapped, wide, steps=2)
    for gradient in kept:
        assert_close(gradient, own, "kept gradient")


def case_buckets_learn_the_order_of_backward():
    plain = Custom(lambda model, x: routed(model, x, [2, 0, 1]), layers=square_layers(4))
    wrapped = ddp.DistributedDataParallel(copy.deepcopy(plain), bucket_cap_mb=1e-5)
    train_both(plain, wrapped)
    layers = {p: name.split(".")[1] for name, p in wrapped.module.named_parameters()}
    buckets = wrapped._own_reducer.layout.buckets
    assert "".join(layers[bucket.slots[0].parameter] for bucket in buckets) == "11002233"


def case_compression_rounds_twice_at_most():
    plain, batch = mlp(6, random.randint(300, 400), 500, 2), shares()
    wrapped = ddp.DistributedDataParallel(copy.deepcopy(plain), compress="bf16")
    backward_both(plain, wrapped, batch)
    # bfloat16 rounds by 2**-8: each rank's share, which may exceed the mean, and then their sum.
    assert_same_gradients(plain, wrapped, tolerance=2e-2)
    shared = wrapped._own_reducer.layout.buckets[0].buffer.shared
    on_a_wire = comm.size > 1 and (len(current_session().hosts) > 1 or not shared)
    grad = wrapped.module[2].weight.grad
    assert torch.equal(grad, grad.bfloat16().float()) == on_a_wire
    # In bfloat16, 256 + 1 is 256.
    scale = ddp.DistributedDataParallel(nn.Linear(1, 1), compress="bf16")
    scale(torch.tensor([1.0 if comm.rank else 256.0])).backward()
    expected = torch.tensor((255 + comm.size) / comm.size)
    if len(current_session().hosts) == 1:
        assert scale.module.weight.grad.bfloat16() == expected.bfloat16()


def case_ranks_start_from_rank_zero():
    with torch.random.fork_rng():
        torch.manual_seed(comm.rank)
        module = nn.Sequential(mlp(6, 5), nn.BatchNorm1d(5))
        module(torch.randn(4, 6))
        module.register_buffer("expanded", torch.randn(1, 3).expand(4, 3))
        module.register_buffer("flags", torch.rand(9) > 0.5)
    module[0][0].bias.requires_grad_(False)
    before = copy.deepcopy(module.state_dict())
    ddp.DistributedDataParallel(module)
    for key, value in module.state_dict().items():
        assert torch.equal(value, comm.allgather(before[key])[0]), key


def case_buffers_can_be_aligned():
    wrapped = wrap(nn.BatchNorm1d(6))
    wrapped(shares()[comm.rank])
    expected = comm.allgather(wrapped.module.running_mean)[0]
    wrapped.sync_buffers()
    assert torch.equal(wrapped.module.running_mean, expected)


def case_unused_on_some_or_all_ranks():
    plain = Custom(routed, layers=square_layers(6))
    wrapped = wrap(plain)
    for _ in range(4):
        routes = [random.sample(range(5), random.randint(1, 3)) for _ in range(comm.size)]

        def loss(model, x, rank, routes=routes):
            return model(x, routes[rank]).square().mean()

        train_both(plain, wrapped, loss=loss, steps=1)
    assert wrapped.module.layers[5][0].weight.grad is None


def case_a_rank_uses_no_parameter_at_all():
    def loss(model, x, rank):
        return model(x.requires_grad_(), [0, 1] if rank else []).square().mean()

    train_both(Custom(routed, layers=square_layers(2)), loss=loss)


def case_a_rank_without_samples_joins_in():
    plain, batch = mlp(), shares()
    wrapped = wrap(plain)
    (square_loss(plain, batch[0], 0) / comm.size).backward()
    if comm.rank == 0:
        square_loss(wrapped, batch[0], 0).backward()
    else:
        wrapped.sync_gradients()
    assert_same_gradients(plain, wrapped)


def case_tied_and_frozen_weights():
    plain = mlp(6, 6, 6, 6, 2)
    plain[4].weight = plain[0].weight
    plain[2].requires_grad_(False)
    wrapped = train_both(plain)
    assert wrapped.module[2].weight.grad is None


def checkpointed(reentrant):
    def forward(model, x, route):
        def nested(x):
            return checkpoint(routed, model, x, route[:2], use_reentrant=reentrant)

        x = checkpoint(nested, x.requires_grad_(), use_reentrant=reentrant)
        for index in route:
            x = checkpoint(model.layers[index], x, use_reentrant=reentrant)
        return x

    routes = [random.choices(range(3), k=4) for _ in range(comm.size)]
    plain = Custom(forward, layers=square_layers(3))
    train_both(plain, loss=lambda model, x, rank: model(x, routes[rank]).square().mean())
    # Called around the wrapper, the first sign of a step comes from inside a nested backward.
    train_both(
        plain := Custom(forward, layers=square_layers(3)),
        wrap(plain).module,
        loss=lambda model, x, rank: model(x, routes[rank]).square().mean(),
    )


def case_reentrant_checkpoints_that_reuse_layers():
    checkpointed(reentrant=True)


def case_non_reentrant_checkpoints():
    checkpointed(reentrant=False)


def case_memory_formats():
    plain = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Conv2d(5, 4, 1), nn.Flatten(), nn.Linear(16, 2))
    plain.to(memory_format=torch.channels_last)
    plain[3].weight = nn.Parameter(torch.randn(16, 2).t())
    wrapped = wrap(plain)
    wrapped.module[3].bias = nn.Parameter(plain[3].bias.detach().repeat_interleave(2)[::2])
    wrapped = ddp.DistributedDataParallel(wrapped.module)
    train_both(plain, wrapped, batch=lambda: shares(3, 4, 4))
    backward_both(plain, wrapped, shares(3, 4, 4))
    assert wrapped.module[0].weight.grad.stride() == plain[0].weight.grad.stride()


def case_mixed_dtypes():
    def forward(model, x):
        outputs = (layer(x.to(layer.weight.dtype)) for layer in model.layers)
        return torch.cat([output.abs().double() for output in outputs], 1)

    dtypes = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64] * 2
    random.shuffle(dtypes)
    layers = nn.ModuleList(nn.Linear(6, 4, dtype=dtype) for dtype in dtypes)
    train_both(Custom(forward, layers=layers), loss=lambda m, x, _: m(x).square().mean(), steps=2)


def case_float16_does_not_overflow_in_the_sum():
    wrapped = wrap(nn.Linear(1, 1, bias=False).half())
    wrapped(torch.tensor([[60000.0]]).half()).sum().backward()
    assert wrapped.module.weight.grad.item() == 60000


def case_empty_and_scalar_parameters():
    parts = {"empty": nn.Parameter(torch.zeros(0, 3)), "scale": nn.Parameter(torch.tensor(2.0))}
    train_both(Custom(lambda m, x: x * m.scale + m.empty.sum(), **parts))


def case_sparse_embeddings():
    def forward(model, ids, rank):
        total = model.bag(ids) + nn.functional.embedding(ids, model.table, sparse=True).sum(1)
        if rank % 2 == 0:
            total = total + model.sometimes(ids).sum(1)
        total = total + model.tied(ids).sum(1)
        return total @ model.tied.weight.t() if rank == 0 else total

    plain = Custom(
        forward,
        bag=nn.EmbeddingBag(20, 4, sparse=True),
        table=nn.Parameter(torch.randn(20, 4)),
        sometimes=nn.Embedding(20, 4, sparse=True),
        tied=nn.Embedding(20, 4, sparse=True),
        never=nn.Embedding(20, 4, sparse=True),
    )
    train_both(
        plain,
        batch=lambda: shares(2, make=lambda *shape: torch.randint(20, shape)),
        loss=lambda model, ids, rank: model(ids, rank).tanh().mean(),
    )


def penalised(model, x, rank):
    score = model(x.requires_grad_())
    (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
    return score.mean() + (slope.norm(dim=1) - 1).square().mean()


def case_gradient_penalty():
    train_both(mlp(), loss=penalised)


def case_autograd_grad_on_one_rank_is_local():
    plain = mlp()
    wrapped = wrap(plain)
    if comm.rank == 0:
        torch.autograd.grad(wrapped(torch.ones(2, 6)).sum(), list(wrapped.parameters()))
    train_both(plain, wrapped)


def case_backward_with_create_graph():
    plain = mlp()
    wrapped = wrap(plain)
    backward_both(plain, wrapped, shares(), create_graph=True)
    assert_same_gradients(plain, wrapped)
    for model in (plain, wrapped):
        penalty = sum(parameter.grad.square().sum() for parameter in model.parameters())
        model.zero_grad()
        penalty.backward()
    assert_same_gradients(plain, wrapped)


def case_gan():
    plain = nn.ModuleList([mlp(6, 9, 6), mlp(6, 7, 1)])
    wrapped = nn.ModuleList(map(wrap, plain))
    for freeze in (True, False, True):
        train_both(
            plain, wrapped, loss=lambda m, x, r: penalised(m[1], m[0](x).detach(), r), steps=1
        )
        for models in (plain, wrapped):
            models[1].requires_grad_(not freeze)
        train_both(plain, wrapped, loss=lambda m, x, _: -m[1](m[0](x)).mean(), steps=1)
        for models in (plain, wrapped):
            models[1].requires_grad_(True)


def case_two_models_in_an_order_that_differs_by_rank():
    plain = nn.ModuleList([mlp(6, 5, 6), mlp(6, 7, 6)])
    wrapped = nn.ModuleList(map(wrap, plain))
    train_both(plain, wrapped, loss=lambda m, x, r: m[r % 2](m[1 - r % 2](x)).square().mean())


def case_two_wrappers_share_a_layer():
    trunk = mlp(6, 6)
    plain = nn.ModuleList(nn.Sequential(trunk, mlp(6, 2)) for _ in range(2))
    wrapped = nn.ModuleList(map(ddp.DistributedDataParallel, copy.deepcopy(plain)))
    for head in (0, 1, 0):
        train_both(plain, wrapped, loss=lambda m, x, r, head=head: square_loss(m[head], x, r))


def case_accumulation_with_no_sync():
    plain = Custom(routed, layers=square_layers(3))
    wrapped = wrap(plain)

    def through(layer):
        return lambda model, x, rank: model(x, [layer]).square().mean()

    for set_to_none in (True, False, True):
        calls = wrapped._own_reducer.group.channel.entered
        with wrapped.no_sync():
            backward_both(plain, wrapped, shares(), through(0))
            backward_both(plain, wrapped, shares(), through(1))
        assert wrapped._own_reducer.group.channel.entered == calls
        backward_both(plain, wrapped, shares(), through(1))
        assert_same_gradients(plain, wrapped)
        plain.zero_grad(set_to_none)
        wrapped.zero_grad(set_to_none)


def case_clipping_by_global_norm():
    plain = mlp()
    wrapped = wrap(plain)
    backward_both(plain, wrapped, shares())
    norms = [nn.utils.clip_grad_norm_(model.parameters(), 1e-3) for model in (wrapped, plain)]
    assert_close(*norms, "norm")
    assert_same_gradients(plain, wrapped)


def case_gradient_data_is_reassigned():
    plain = mlp()
    wrapped = wrap(plain)
    for _ in range(3):
        backward_both(plain, wrapped, shares())
        assert_same_gradients(plain, wrapped)
        for parameter in [*plain.parameters(), *wrapped.parameters()]:
            parameter.grad.data = parameter.grad.data.clamp(-0.01, 0.01)


def case_the_programs_own_hooks_come_first():
    def halve(parameter):
        parameter.grad.mul_(0.5)

    plain = mlp()
    wrapped = wrap(plain)
    for parameter in [*plain.parameters(), *wrapped.parameters()]:
        parameter.register_post_accumulate_grad_hook(halve)
    backward_both(plain, wrapped, shares())
    assert_same_gradients(plain, wrapped)


def case_buckets_leave_during_backward():
    wrapped = ddp.DistributedDataParallel(mlp(6, 6, 6), bucket_cap_mb=1e-5)
    bucket, averaged = wrapped._own_reducer.layout.buckets[0], threading.Event()
    start = bucket.start
    bucket.start = lambda: (start(), averaged.set())
    seen = []
    first_weight = wrapped.module[0].weight
    first_weight.register_hook(lambda _: seen.append(comm.size == 1 or averaged.wait(30)))
    wrapped(torch.ones(2, 6)).sum().backward()
    assert seen == [True]


def case_without_a_communication_thread():
    plain = mlp()
    wrapped = wrap(plain)
    wrapped._own_reducer._background._threaded = False
    train_both(plain, wrapped)


def case_converted_after_wrapping():
    plain = mlp()
    wrapped = train_both(plain)
    for dtypes in ([torch.float64], [torch.float32], [torch.float64, torch.float32]):
        for dtype in dtypes:
            plain.to(dtype), wrapped.to(dtype)
        # The weights have been through float32, so its tolerance holds for float64 too.
        train_both(plain, wrapped, lambda d=dtype: [x.to(d) for x in shares()], tolerance=2e-5)


def case_memory_format_changed_after_wrapping():
    plain = nn.Conv2d(3, 4, 3)
    wrapped = train_both(plain, batch=lambda: shares(3, 4, 4))
    wrapped.to(memory_format=torch.channels_last)
    train_both(plain, wrapped, batch=lambda: shares(3, 4, 4))


def case_unfrozen_after_wrapping_and_called_around_the_wrapper():
    plain = mlp(6, 5, 2).requires_grad_(False)
    module = wrap(plain).module
    gc.collect()
    for layer in (2, 0):
        plain[layer].requires_grad_(True), module[layer].requires_grad_(True)
        train_both(plain, module)


def case_grown_and_wrapped_again():
    plain = mlp(6, 6)
    wrapped = train_both(plain)
    plain.append(nn.Linear(6, 2))
    wrapped.module.append(copy.deepcopy(plain[-1]))
    with pytest.raises(ddp.UsageError, match=r"2\.weight was added"):
        wrapped(torch.ones(1, 6)).sum().backward()
    train_both(plain, ddp.DistributedDataParallel(wrapped.module))


def case_replaced_parameters_are_refused_around_the_wrapper_too():
    module = wrap(mlp()).module
    module.load_state_dict(copy.deepcopy(module.state_dict()), assign=True)
    module(torch.ones(1, 6)).sum().backward()
    with pytest.raises(ddp.UsageError, match="Wrap the model again"):
        torch.optim.SGD(module.parameters()).step()


def case_a_copy_evaluates_but_does_not_train():
    wrapped, x = wrap(mlp()), torch.ones(1, 6)
    twin = copy.deepcopy(wrapped)
    assert torch.equal(twin(x), wrapped(x))
    with pytest.raises(ddp.UsageError, match="copied"):
        twin(x).sum().backward()


def case_a_step_on_unsynced_gradients_is_refused():
    plain = mlp()
    wrapped = wrap(plain)
    with wrapped.no_sync():
        backward_both(plain, wrapped, shares())
    with pytest.raises(ddp.UsageError, match="no_sync"):
        torch.optim.SGD(wrapped.parameters()).step()
    wrapped.sync_gradients()
    train_both(plain, wrapped)


def case_training_goes_on_after_a_backward_raised():
    plain = mlp(6, 6, 6)
    wrapped = wrap(plain)
    for model in (wrapped, wrapped.module):
        x = torch.ones(1, 6, requires_grad=True) * 1
        x.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(x).sum().backward()
        plain.zero_grad(), model.zero_grad()
        train_both(plain, model)


def case_models_that_differ_are_refused():
    odd = comm.size - 1
    if not odd:
        return  # one rank cannot disagree
    with pytest.raises(ddp.MismatchError, match=r"parameter 2\.weight as float32 \[3, 5\]") as info:
        ddp.DistributedDataParallel(mlp(6, 5, 3 if comm.rank == odd else 2, 2))
    assert info.value.culprits == ((0, 1) if comm.size == 2 else (odd,))
    assert "4.weight" not in str(info.value)


def case_dead_models_give_everything_back():
    def usage():
        gc.collect()
        ddp.DistributedDataParallel(nn.Linear(1, 1))
        return Path("/proc/self/maps").read_text().count("ddp-window"), len(Reducer.active)

    windows, reducers = usage()
    for _ in range(5):
        train_both(mlp(), steps=1)
    after = usage()
    assert after[0] <= windows + 1
    assert after[1] <= reducers + 1


if __name__ == "__main__":
    run_cases(globals(), on_both_paths())
