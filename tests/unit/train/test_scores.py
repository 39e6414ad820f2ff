"""Losses and metrics, against PyTorch's own and figures worked out on paper."""

import pytest
import torch
from torch.nn import functional

from ddp.train.common.task import ANY_LENGTH, Task
from ddp.train.model.scores import Sums


@pytest.mark.parametrize(("shape", "returned"), [((), ()), ((), (1,)), ((3,), (3,))])
def test_one_score_for_a_yes_or_no_gets_the_binary_loss(shape, returned):
    scores, labels = torch.randn(5, *returned), torch.randint(2, (5, *shape))
    expected = functional.binary_cross_entropy_with_logits(scores.view_as(labels), labels.float())
    task = Task(2, shape)
    torch.testing.assert_close(task.loss_sum(scores, labels) / task.count(labels), expected)


def test_the_next_token_is_scored_and_padding_is_not():
    scores, labels = torch.randn(2, 3, 7), torch.tensor([[1, 2, 3], [4, 5, -100]])
    expected = functional.cross_entropy(scores[[0, 0, 1], [0, 1, 0]], torch.tensor([2, 3, 5]))
    task = Task(7, ANY_LENGTH, next_token=True)
    torch.testing.assert_close(task.loss_sum(scores, labels) / task.count(labels), expected)


def test_a_classifiers_metrics():
    sums = Sums(Task(3, ()))
    for guesses, labels in (([0, 0], [0, 1]), ([1, 1], [1, 1])):
        sums.add(torch.eye(3)[guesses], torch.tensor(labels), 1.0)
    result = sums.result()
    assert result.confusion == [[1, 0, 0], [1, 2, 0], [0, 0, 0]]
    assert result.metrics == pytest.approx({"accuracy": 0.75, "f1": (2 / 3 + 4 / 5) / 2})
    assert result.loss == 0.5


def test_a_regressions_metrics():
    sums = Sums(Task(0, (1,)))
    sums.add(torch.tensor([[1.0], [5.0]]), torch.tensor([[0.0], [8.0]]), 10.0)
    assert sums.result().metrics == pytest.approx({"rmse": 5**0.5, "mae": 2, "r2": 1 - 5 / 16})
