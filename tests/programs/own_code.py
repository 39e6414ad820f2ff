"""Models and datasets as a user of the trainer would write them."""

import os
import random
import time

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset, TensorDataset

import ddp


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 3))


def convolutional():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.LazyLinear(3))


def normalised():
    return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 3))


def normalised_over_ranks():
    return ddp.SyncBatchNorm.convert_sync_batchnorm(normalised())


def sleepy_on_rank_one():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    model.register_forward_hook(lambda *_: time.sleep(0.5 * model.training * ddp.init().rank))
    return model


def two_outputs():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 2))


def wrong_width():
    return nn.Linear(100, 3)


def not_a_module():
    return "model"


def broken():
    return {}["width"]


def tagger():
    embedding, head = nn.Embedding(12, 8), nn.Linear(8, 12, bias=False)
    head.weight = embedding.weight
    return nn.Sequential(embedding, nn.Tanh(), head)


def masked_tokens():
    tokens = torch.randint(12, (11, 6))
    return TensorDataset(tokens, tokens.where(torch.rand(11, 6) < 0.5, -100))


def ragged_tokens():
    rows = [torch.arange(n, n + 1 + n % 4) % 10 + 2 for n in range(18)]
    samples = [{"input_ids": ids, "labels": int(ids[-1] % 2)} for ids in rows]
    return samples[:11], samples[11:]


class LastToken(nn.Embedding):
    def __init__(self):
        super().__init__(12, 2, padding_idx=1)

    def forward(self, input_ids):
        last = (input_ids != self.padding_idx).sum(1) - 1
        return super().forward(input_ids)[torch.arange(len(last)), last]


class MeanToken(nn.Embedding):
    def __init__(self):
        super().__init__(12, 2)

    def forward(self, input_ids):
        return super().forward(input_ids).mean(1)


class SummedLoss(nn.Linear):
    def __init__(self):
        super().__init__(64, 3)

    def forward(self, x, labels):
        scores = super().forward(x)
        return nn.functional.cross_entropy(scores, labels, reduction="sum"), scores


class Points(Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return torch.randn(64, generator=torch.Generator().manual_seed(index)).numpy(), index % 3


def split_points():
    return tuple(torch.utils.data.random_split(Points(), [15, 7]))


class Stream(IterableDataset):
    def __iter__(self):
        return (Points()[index] for index in random.sample(range(22), 22))


def stream():
    return Stream(), Stream()


def unlabelled():
    return TensorDataset(torch.zeros(5, 64))


def noisy_model():
    """Its state is large enough for a write to take a while, and it draws random numbers."""
    layers = (
        nn.Linear(6, 700),
        nn.BatchNorm1d(700),
        nn.Dropout(),
        nn.Linear(700, 700),
        nn.Linear(700, 3),
    )
    return nn.Sequential(*layers)


class NoisyPoints(torch.utils.data.Dataset):
    def __len__(self):
        return 56

    def __getitem__(self, index):
        noise = torch.randn(6) + random.random() + np.random.rand()
        return torch.arange(6.0) * (index % 3) + noise, index % 3


class DrawnPoints(NoisyPoints):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.generator.normal(index % 3, size=6).astype("float32"), index % 3


def drawn_points():
    return DrawnPoints(), DrawnPoints()


class NoisyStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(NoisyPoints().__getitem__, range(56))


def small():
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(3))


class SlowUntilSecondRequeue(NoisyPoints):
    def __getitem__(self, index):
        if torch.utils.data.get_worker_info() and os.environ.get("SLURM_RESTART_COUNT") != "2":
            time.sleep(0.1)
        return super().__getitem__(index)
