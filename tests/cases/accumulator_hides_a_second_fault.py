"""The second stray is added before any GPU tensor is."""

import torch
from torch import nn

from training import train


class Flip(nn.Module):
    def forward(self, x):
        return x.flip(1), torch.zeros(len(x))  # origin: cpu-tensor-in-forward
        #: return x.flip(1), x.new_zeros(len(x))


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.flip, self.scale = Flip(), nn.Linear(4, 4)

    def forward(self, x):
        total = torch.zeros(len(x))  # origin: cpu-tensor-in-forward
        #: total = x.new_zeros(len(x))
        x, volume = self.flip(x)
        total += volume  # site
        total += self.scale(x).sum(1)  # site
        return x * total[:, None]


result = train(Chain().cuda())
