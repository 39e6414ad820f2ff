"""Finding the random generators that an object owns."""

import functools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from ddp.data import generators

AT_THE_TOP, UNRELATED = np.random.default_rng(0), np.random.default_rng(1)


class Holder(torch.utils.data.Dataset):
    def __init__(self, thing):
        self.thing = thing

    def __len__(self):
        return 1

    @property
    def costly(self):
        pytest.fail("a property was run")


class UsesAGlobal:
    def __getitem__(self, index):
        return [AT_THE_TOP.random() for _ in range(index)]


@pytest.mark.parametrize(
    "place",
    [
        Holder,
        lambda g: Subset(ConcatDataset([Holder(0), Holder([{"noise": g}])]), [0]),
        lambda g: Holder(lambda x: x + g.random()),
        lambda g: Holder(functools.partial(max, key=g.random)),
        lambda g: type("Derived", (type("Base", (UsesAGlobal,), {"shared": g}),), {})(),
    ],
)
def test_it_is_found_wherever_the_dataset_keeps_it(place):
    generator = random.Random(0)
    assert generator in generators.find_generators(place(generator)).values()


def test_of_a_modules_variables_only_those_that_its_code_names_count():
    assert list(generators.find_generators(UsesAGlobal()).values()) == [AT_THE_TOP]


def test_the_global_generators_are_left_alone():
    drawing = random.random, np.random.rand, torch.default_generator, random.SystemRandom()
    assert generators.find_generators(Holder(drawing)) == {}


@pytest.mark.parametrize("bits", [np.random.PCG64, np.random.MT19937, np.random.Philox])
def test_reseeding_keeps_twins_in_step_and_others_apart(bits):
    found = {
        name: np.random.Generator(bits(seed)) for name, seed in zip("abc", (0, 0, 1), strict=True)
    }
    states = generators.states_of(found)
    first = found["a"].random()
    generators.reseed(found, states, 5)
    a, b, c = (generator.random() for generator in found.values())
    assert a == b and len({a, c, first}) == 3
    generators.restore_states(found, states)
    assert found["a"].random() == first
