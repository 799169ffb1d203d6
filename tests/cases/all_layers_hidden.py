"""The optimizer refuses a model without registered parameters."""

import torch
from torch import nn


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(4, 4)]  # origin crashes: unregistered-module
        #: self.layers = nn.ModuleList([nn.Linear(4, 4)])


model = Stack().cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  # site
result = torch.zeros(())
