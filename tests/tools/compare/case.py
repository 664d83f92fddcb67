"""A small regression with dropout, which the tests compare in Python and from the command line."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import mhc_compile


class Net(nn.Module):
    def __init__(self, hidden=8):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.LayerNorm(8), nn.Linear(8, hidden), nn.Dropout(0.2), nn.Linear(hidden, 8))
            for _ in range(2)
        )
        self.norm = nn.LayerNorm(8)

    def forward(self, x):
        x = x + self.first(x)
        return self.norm(x + self.second(x))


X = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))
BATCHES = [(x, x.roll(1, 1).tanh()) for x in X.split(4)]
WIDE = {"wide": {"streams": 1, "build": lambda: Net(16)}}  # quick, since it has no mixers


def loss(model, batch):
    return functional.mse_loss(model(batch[0]), batch[1])


def loader(**keywords):
    return DataLoader(TensorDataset(X, X.roll(1, 1).tanh()), 4, shuffle=True, **keywords)


def make(**changes):
    data = {"build": Net, "loss": loss, "training": BATCHES, "validation": BATCHES[:1]}
    return data | {"steps": 6, "seeds": 1, "evaluations": 2, "learning_rate": 0.02, "equal_time": False} | changes


def run(**changes):
    return mhc_compile.compare(**make(**changes))
