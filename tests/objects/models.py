"""Models that hide things, for the tests of adoption."""

import torch
from torch import nn

from samedevice.objects.adopt import adopt
from samedevice.objects.walk import walk


class Net(nn.Module):
    def __init__(self, sequence=list, mapping=dict):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Linear(2, 2)
        shared = nn.Linear(2, 2)
        self.stages = sequence(
            [sequence([shared, nn.BatchNorm1d(2), shared]), sequence([nn.Dropout()])]
        )
        self.heads = mapping({"a": nn.Linear(2, 2)})
        self.last = nn.Linear(2, 1)

    def forward(self, x):
        x = self.stem(x)
        for stage in self.stages:
            for layer in stage:
                x = layer(x)
        return self.last(self.heads["a"](x))


class Filter:
    def __init__(self):
        self.fc = nn.Linear(2, 2)
        self.gain = nn.Parameter(torch.ones(2))
        self.window = torch.ones(2)

    def __call__(self, x):
        return self.fc(x) * self.gain * self.window


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(2, 2)
        self.steps = [nn.Linear(2, 2), torch.relu, self.fc]
        self.gains = {0: nn.Parameter(torch.ones(2)), 1: torch.ones(2)}
        self.shortcuts = [self.fc, nn.Sequential(self.fc)]
        self.offset = torch.ones(2)
        self.tables = [torch.ones(2), torch.ones(2)]
        self.tied = self.fc.weight.detach().T
        self.prior = torch.distributions.Normal(torch.zeros(2), 1.0, validate_args=False)
        self.filter = Filter()
        self.teacher = [nn.Linear(2, 2)]
        self.teacher[0].table = torch.ones(2)

    def forward(self, x):
        for step in self.steps + self.shortcuts:
            x = step(x)
        x = x * self.gains[0] * self.gains[1] + self.offset + torch.stack(self.tables).sum(0)
        x = self.prior.log_prob(x @ self.tied) + self.filter(x)
        return x + self.teacher[0](x) + self.teacher[0].table


def everything(device=None):
    return adopt(Everything(), device, keep_hidden=["teacher"])


def module(**attributes):
    result = nn.Module()
    for name, value in attributes.items():
        setattr(result, name, value)
    return result


def tensors(obj):
    return [node.value for node in walk(obj) if isinstance(node.value, torch.Tensor)]
