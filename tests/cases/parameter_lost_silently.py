"""The moved copy of a Parameter is not in `parameters()`."""

import torch
from torch import nn

from training import train


class Gained(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.gain = nn.Parameter(torch.ones(4)).cuda()  # warning: parameter-lost
        #: self.gain = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return super().forward(x) * self.gain


result = train(Gained().cuda())
