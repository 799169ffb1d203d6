"""`eval()` does not reach a hidden layer, so copying is not enough."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        block = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
        self.blocks = [block]  # origin inexact: unregistered-module
        #: self.blocks = nn.ModuleList([block])

    def forward(self, x):
        return self.blocks[0](x)  # site


result = Net().cuda().eval()(torch.randn(2, 4).cuda())
