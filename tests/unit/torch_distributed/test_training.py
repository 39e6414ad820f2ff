"""The rank's checksums, their spacing, and its view of a sampler's epochs."""

import math

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from ddp_watchdog.recorders.torch_distributed.training import checksums
from ddp_watchdog.recorders.torch_distributed.training.epochs import Epochs
from ddp_watchdog.recorders.torch_distributed.training.replica import Schedule

SAMPLES = list(range(64))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(3, 5), (300, 500)])
def test_any_one_bit_changes_a_checksum(shape, dtype):
    weights = torch.randn(shape).to(dtype)
    sums = {checksums.checksum(weights)}
    for bit in range(8 * dtype.itemsize):
        changed = weights.clone()
        changed.view(torch.uint8)[2, bit // 8] ^= 1 << bit % 8
        sums.add(checksums.checksum(changed))
    assert len(sums) == 8 * dtype.itemsize + 1


def test_large_finite_halves_have_a_finite_total():
    assert checksums.total(torch.full([100], 60_000.0, dtype=torch.float16)) == 6e6


@pytest.mark.parametrize(("cost_s", "every"), [(5e-4, 1), (1e-3, 8), (0.02, 128)])
def test_digests_are_spaced_to_stay_within_their_budget(cost_s, every):
    schedule = Schedule()
    for updates in range(1000):
        if not updates % schedule.every:
            schedule.note(updates, cost_s * (30 if updates == 512 else 1), updates * 0.1)
    assert schedule.every == every


def repeating(sampler, batches, before_epoch=lambda epoch: None):
    """Train for epochs of so many `batches`, and return the samplers that were said to repeat."""
    epochs, optimizer, said = Epochs(), torch.nn.Module(), set()
    for epoch, count in enumerate(batches):
        before_epoch(epoch)
        iterator = iter(DataLoader(SAMPLES, 4, sampler=sampler))
        for _, indices in zip(range(count), iterator._sampler_iter, strict=False):
            epochs.note_indices(iterator, indices)
            epochs.note_batch(iterator, is_the_end=False)
            said.add(epochs.repeating_sampler(optimizer))
        epochs.note_batch(iterator, is_the_end=count >= len(iterator))
    return said - {""}


@pytest.mark.parametrize(
    ("batches", "repeats"), [([8, 8], True), ([5, 5, 5], True), ([1, 8], False), ([5, 8], False)]
)
def test_a_peek_or_a_warm_up_is_no_repeated_epoch(batches, repeats):
    sampler = DistributedSampler(SAMPLES, 2, 0)
    assert repeating(sampler, batches) == ({"DistributedSampler"} if repeats else set())


def test_set_epoch_cures_it_and_a_sampler_that_does_not_shuffle_is_left_alone():
    sampler = DistributedSampler(SAMPLES, 2, 0)
    assert repeating(sampler, [8] * 3, sampler.set_epoch) == set()
    assert repeating(DistributedSampler(SAMPLES, 2, 0, shuffle=False), [8] * 3) == set()
    assert repeating(SequentialSampler(SAMPLES), [16] * 3) == set()


def test_a_generator_that_is_seeded_before_each_epoch_repeats_too():
    sampler = RandomSampler(SAMPLES, generator=(generator := torch.Generator()))
    assert repeating(sampler, [16, 16], lambda _: generator.manual_seed(1)) == {"RandomSampler"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sample_of_a_large_gradient_shows_a_layer_of_nans(dtype):
    gradient = torch.ones(1 << 20, dtype=dtype)
    assert checksums.is_too_large_to_read(gradient) and checksums.total_of_a_sample(gradient) == 256
    gradient[-10_000:] = torch.nan
    assert math.isnan(checksums.total_of_a_sample(gradient))


def test_a_tensor_whose_storage_was_freed_is_not_read():
    (weights := torch.ones(8)).untyped_storage().resize_(0)
    assert checksums.checksum(weights) == 0
