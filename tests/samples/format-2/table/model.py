from torch import nn


def linear():
    return nn.Linear(25, 3)
