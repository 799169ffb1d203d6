"""Training only the head is no fault, nor is a loss built in `forward`."""

import torch
from torch import nn

from training import train


class Net(nn.Sequential):
    def forward(self, x):
        return nn.Softmax(1)(super().forward(x))


model = Net(nn.Linear(4, 4), nn.Linear(4, 4)).cuda()
optimizer = torch.optim.SGD(model[1].parameters(), lr=0.1)
result = train(nn.Sequential(model), optimizer)
