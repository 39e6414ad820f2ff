"""The step that reports give for a program that only has optimizers to show it."""

import torch

from ddp_watchdog.recorders.torch_distributed.training.steps import StepCounter


class Optimizer:
    def __init__(self, **state):
        self.state = {"a parameter": state} if state else {}


def steps_after(optimizers):
    counter = StepCounter()
    return [counter.updates + 1 for optimizer in optimizers if counter.after_update(optimizer)]


def test_it_is_the_step_after_the_latest_update():
    assert steps_after([Optimizer()] * 3) == [2, 3, 4]


def test_two_optimizers_count_once():
    critic, generator = Optimizer(), Optimizer()
    assert steps_after([critic, critic, generator] * 2) == [2, 3, 4, 5]


def test_a_resumed_optimizer_goes_on_from_its_own_count():
    assert steps_after([Optimizer(step=torch.tensor(501.0))] * 2) == [502, 503]
