"""Parameters in a plain list."""

import torch
from torch import nn

from training import train


class Mixture(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.gains = [nn.Parameter(torch.ones(4))]  # origin inexact: unregistered-parameter
        #: self.gains = nn.ParameterList([nn.Parameter(torch.ones(4))])

    def forward(self, x):
        return super().forward(x) * self.gains[0]  # site


result = train(Mixture().cuda())
