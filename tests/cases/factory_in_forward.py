"""A mask made in `forward` without a device."""

import torch
from torch import nn

from training import train


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(4, 4)

    def forward(self, x):
        future = torch.ones(x.shape[0], x.shape[0])  # origin: cpu-tensor-in-forward
        #: future = torch.ones(x.shape[0], x.shape[0], device=x.device)
        scores = self.query(x) @ x.T
        return scores.masked_fill(future.triu(1).bool(), -9.0).softmax(1) @ x  # site


result = train(Attention().cuda())
