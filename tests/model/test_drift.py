"""Fresh mixers give the plain model at any depth."""

import pytest
import torch
from torch import nn

import mhc_compile

WIDTH = 16


class Layer(nn.Module):
    def __init__(self, gain, post_norm):
        super().__init__()
        self.norm, self.linear, self.post_norm = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), post_norm
        self.gain = gain

    def forward(self, x):
        if self.post_norm:
            return self.norm(x + self.gain * self.linear(x).tanh())
        return x + self.gain * self.linear(self.norm(x)).tanh()


@pytest.mark.parametrize("post_norm", [False, True])
def test_240_sites_stay_within_the_documented_tolerance(post_norm):
    model, x = nn.Sequential(*(Layer(0.1, post_norm) for _ in range(240))), torch.randn(8, WIDTH)
    plain = model(x)
    mhc_compile.prepare(model, (x,))
    assert len(list(mhc_compile.named_parameters(model))) == 3 * 241
    assert (model(x) - plain).norm() < 1e-4 * plain.norm()
