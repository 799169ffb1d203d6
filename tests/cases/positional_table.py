"""A table built in several steps and kept as a plain attribute."""

import torch
from torch import nn

from training import train


class Encoding(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        table = torch.zeros(16, 4)
        table[:, ::2] = torch.arange(16)[:, None].sin()
        self.table = table * 0.5  # origin: unregistered-tensor
        #: self.register_buffer("table", table * 0.5)

    def forward(self, x):
        return super().forward(x + 2 * self.table[: len(x)])  # site


result = train(Encoding().cuda())
