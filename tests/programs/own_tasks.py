"""Samples, models and losses in the forms that people write."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset, random_split


def three_splits():
    points = torch.randn(30, 4)
    return random_split(TensorDataset(points, (points[:, 0] > 0).long()), [13, 9, 8])


def dicts():
    rows = enumerate(torch.randn(13, 4))
    return [{"name": f"n{n}", "id": n, "x": x, "label": n % 2} for n, x in rows]


def unlabelled_dicts():
    return [{"x": x} for x in torch.randn(13, 4)]


def sentences():
    return [(torch.randint(1, 9, (2 + n % 5,)), n % 2) for n in range(13)]


def pad(samples):
    rows, labels = zip(*samples, strict=True)
    return pad_sequence(rows, batch_first=True), torch.tensor([*map(len, rows)]), [*labels]


def collated():
    return {"train": sentences(), "validation": sentences(), "collate_fn": pad}


def own_labels():
    """Random tokens, which only a model that copies its input could predict."""
    rows = (torch.randint(16, (4 + n % 5,)) for n in range(200))
    samples = [{"input_ids": ids, "labels": ids} for ids in rows]
    return samples[:160], samples[160:]


def one_score():
    (model := nn.Linear(4, 1)).register_forward_hook(lambda *call: call[-1].squeeze())
    return model


def three_scores():
    return nn.Linear(4, 3)


class WithFeatures(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, x):
        return super().forward(x), x


class OwnLoss(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, x, label):
        scores = super().forward(x)
        return {"loss": 3 * functional.cross_entropy(scores, label), "logits": scores}


class Autoencoder(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, batch):
        return functional.mse_loss(super().forward(batch["x"]), batch["x"])


class Bag(nn.Embedding):
    def __init__(self):
        super().__init__(9, 2, padding_idx=0)

    def forward(self, ids, lengths):
        return super().forward(ids).sum(1) / lengths[:, None]


class Recurrent(nn.Module):
    def __init__(self, both_ways=False):
        super().__init__()
        self.embed = nn.Embedding(16, 16)
        self.layer = nn.GRU(16, 8 if both_ways else 16, batch_first=True, bidirectional=both_ways)

    def forward(self, input_ids):
        return 4 * self.layer(self.embed(input_ids))[0]


def both_ways():
    return Recurrent(both_ways=True)


def tripled(outputs, targets):
    return 3 * functional.cross_entropy(outputs[0], targets, reduction="none")


def summed(outputs, targets):
    return tripled(outputs, targets).sum()
