"""A cache filled after the move, without a device."""

import torch
from torch import nn

from training import train


class Cached(nn.Linear):
    cache = None

    def forward(self, x):
        if self.cache is None:
            self.cache = torch.arange(4.0)  # origin: cpu-tensor-in-forward
            #: self.cache = torch.arange(4.0, device=x.device)
        return super().forward(x) + self.cache  # site


result = train(Cached(4, 4).cuda())
