"""A hidden layer that a later optimizer trains, and one trained by hand."""

import torch
from torch import nn

from training import train


class Pair(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.helpers = [nn.Linear(4, 4).cuda(), nn.Linear(4, 4).cuda()]

    def forward(self, x):
        return super().forward(self.helpers[0](self.helpers[1](x)))


model = Pair().cuda()
train(model)
model.helpers[1].weight.data -= 0.1 * model.helpers[1].weight.grad
result = train(model, torch.optim.SGD(model.helpers[0].parameters(), lr=0.1))
