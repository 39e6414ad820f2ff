"""What trying the user's model shows: its padding, whether it is causal, and its kind of loss."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

from ddp import UsageError
from ddp.train.common.task import ANY_LENGTH, IGNORED, Task
from ddp.train.data.collating import Collator
from ddp.train.data.inputs import Presentation
from ddp.train.data.survey import Examples
from ddp.train.model import next_token, padding, probing
from ddp.train.model.objective import Objective, loss_in, scores_in

ROWS = [(torch.arange(3 + n % 5) * (n + 1) + n) % 7 + 3 for n in range(15)]
SENTENCES = [{"input_ids": ids, "labels": int(ids[-1] % 2)} for ids in ROWS]
TAGGED = [{"input_ids": ids, "labels": ids % 3} for ids in ROWS]
OWN_TOKENS = [{"input_ids": ids, "labels": ids} for ids in ROWS]
NEXT_TOKENS = [{"input_ids": ids[:-1], "labels": ids[1:]} for ids in ROWS]


class Model(nn.Module):
    """`read` makes the output from the model, the vectors of the tokens, and the batch."""

    def __init__(self, read, padding_idx=None, **attributes):
        super().__init__()
        self.embed, self.read = nn.Embedding(10, 10, padding_idx), read
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, input_ids, attention_mask, labels=None):
        batch = SimpleNamespace(ids=input_ids, mask=attention_mask, labels=labels)
        return self.read(self, self.embed(input_ids), batch)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def fit(model, samples, function=None):
    examples, fields = Examples(samples, Collator()), ("input_ids", "attention_mask")
    task = Task(2, ()) if isinstance(samples[0]["labels"], int) else Task(10, ANY_LENGTH)
    present = Presentation("saved", "float32", "by name", fields, "labels")
    from_model = loss_in(present.call(model, *examples.batch())) is not None
    objective = Objective(task, present, function, from_model)
    objective = next_token.adapt_objective(model, objective, examples.batch(5), "mine.py:model")
    padding_id, objective = padding.choose(model, objective, examples)
    return SimpleNamespace(model=model, objective=objective, padding_id=padding_id)


def call(fitted, samples):
    inputs, targets = Collator(padding_id=fitted.padding_id)(samples)
    return fitted.objective.call(fitted.model, inputs, targets), targets


def loss(fitted, samples):
    return fitted.objective.loss_sum(*call(fitted, samples))


def assert_as_if_alone(fitted, samples):
    together, apart = loss(fitted, samples), sum(loss(fitted, [sample]) for sample in samples)
    torch.testing.assert_close(together, apart)
    weights = fitted.model.embed.weight
    torch.testing.assert_close(*(torch.autograd.grad(each, weights) for each in (together, apart)))


def last_token(model, vectors, batch):
    return vectors[torch.arange(len(vectors)), (batch.ids != 2).sum(1) - 1]


def with_loss(scores, batch):
    rows = scores.flatten(0, -2)
    mean = functional.cross_entropy(rows, batch.labels.flatten())
    return {"loss": mean, "logits": scores}


@pytest.mark.parametrize(
    "declared",
    [
        {"config": SimpleNamespace(pad_token_id=2)},
        {"tokenizer": SimpleNamespace(pad_token_id=2)},
        {"pad_token_id": 2},
        {"padding_idx": 2},
        {"padding_idx": 2, "config": SimpleNamespace(pad_token_id=99), "pad_token_id": 1},
    ],
)
def test_tokens_are_padded_with_the_id_that_the_model_heeds(declared):
    fitted = fit(Model(last_token, **declared), SENTENCES)
    assert (fitted.padding_id, fitted.objective.presentation.unpadded) == (2, ())
    assert_as_if_alone(fitted, SENTENCES)


def test_a_model_that_heeds_the_mask_gets_whole_batches():
    fitted = fit(Model(lambda _, v, batch: (v * batch.mask[..., None]).sum(1)), SENTENCES)
    assert (fitted.padding_id, fitted.objective.presentation.unpadded) == (0, ())


HEEDLESS = {
    "a mean": (lambda _, v, batch: v.mean(1), SENTENCES),
    "the last place": (lambda _, v, batch: v[:, -1], SENTENCES),
    "an id that it does not declare": (last_token, SENTENCES),
    "its own loss": (lambda _, v, batch: with_loss(v.mean(1), batch), SENTENCES),
    "tags": (lambda _, v, batch: v + v.mean(1, keepdim=True), TAGGED),
    "tags, classes first": (lambda _, v, batch: (v + v[:, -1:]).transpose(1, 2), TAGGED),
    "tags and a loss": (lambda _, v, batch: with_loss(v + v[:, -1:], batch), TAGGED),
}


@pytest.mark.parametrize("name", HEEDLESS)
def test_a_model_that_heeds_no_padding_sees_none(name):
    read, samples = HEEDLESS[name]
    assert_as_if_alone(fit(Model(read), samples), samples)


def test_lengths_may_differ_only_after_training():
    fitted = fit(Model(HEEDLESS["a mean"][0]), SENTENCES[::5])
    assert_as_if_alone(fitted, SENTENCES)


def test_a_head_that_starts_at_zero_hides_nothing():
    nn.init.zeros_((head := nn.Linear(10, 2, bias=False)).weight)
    fitted = fit(Model(lambda m, v, _: m.head(v.mean(1)).squeeze(), head=head), SENTENCES)
    assert not head.weight.any()
    nn.init.normal_(head.weight)
    alone = torch.stack([call(fitted, [sample])[0] for sample in SENTENCES[:7]])
    torch.testing.assert_close(scores_in(call(fitted, SENTENCES[:7])[0]), alone)


def test_one_that_needs_whole_batches_and_heeds_no_padding_is_refused():
    model = Model(lambda m, v, _: m.norm(v.mean(1)), norm=nn.BatchNorm1d(10))
    with pytest.raises(UsageError, match="changes when that is padded with 0"):
        fit(model, SENTENCES)


def causal(model, vectors, batch):
    return vectors.cumsum(1)


PEEKING = {
    "everywhere": lambda _, v, batch: v + v.sum(1, keepdim=True),
    "one ahead": lambda _, v, batch: v + functional.pad(v[:, 1:], (0, 0, 0, 1)),
    "faintly": lambda _, v, batch: v + 1e-3 * v.mean(1, keepdim=True),
}


@pytest.mark.parametrize("samples", [OWN_TOKENS, NEXT_TOKENS], ids=["own", "shifted"])
@pytest.mark.parametrize("name", PEEKING)
def test_a_language_model_that_looks_ahead_is_refused(name, samples):
    with pytest.raises(UsageError, match=r"mine\.py:model is not causal"):
        fit(Model(PEEKING[name]), samples)


def test_a_causal_model_has_its_labels_shifted_once():
    noisy = Model(lambda *given: functional.dropout(causal(*given)))
    assert fit(noisy, OWN_TOKENS).objective.task.next_token
    model = Model(causal)
    own, shifted = (loss(fit(model, each), each) for each in (OWN_TOKENS, NEXT_TOKENS))
    torch.testing.assert_close(own, shifted)


def test_a_model_may_look_both_ways_for_tokens_that_are_hidden():
    hidden = [
        {"input_ids": ids.where(ids % 2 == 0, 1), "labels": ids.where(ids % 2 == 1, IGNORED)}
        for ids in ROWS
    ]
    assert not fit(Model(PEEKING["everywhere"]), hidden).objective.task.next_token


@pytest.mark.parametrize("shift", [0, 1])
def test_the_users_loss_scores_the_next_token_whether_it_shifts_or_not(shift):
    def function(scores, labels):
        scores = scores[:, : scores.shape[1] - shift]
        return functional.cross_entropy(scores.transpose(1, 2), labels[:, shift:])

    model = Model(causal)
    theirs, ours = (loss(fit(model, OWN_TOKENS, f), OWN_TOKENS) for f in (function, None))
    torch.testing.assert_close(theirs, ours)


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_sum_is_told_from_a_mean_even_if_it_is_random(reduction, noise):
    def read(_, vectors, batch):
        scores = vectors[:, 0] + noise * torch.randn_like(vectors[:, 0])
        return functional.cross_entropy(scores, batch.labels, reduction=reduction), scores

    fitted, examples = fit(Model(read), SENTENCES), Examples(SENTENCES, Collator())
    assert probing.loss_is_a_mean(fitted.model, fitted.objective, examples) == (reduction == "mean")
