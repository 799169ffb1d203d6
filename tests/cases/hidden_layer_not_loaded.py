"""`load_state_dict` misses a hidden layer, so copying is not enough."""

import torch
from torch import nn


class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.layers = [nn.Linear(4, 4)]  # origin inexact: unregistered-module
        #: self.layers = nn.ModuleList([nn.Linear(4, 4)])


model = Net().cuda()
model.load_state_dict(Net().state_dict())
result = model.layers[0](torch.ones(4).cuda())  # site
