"""Layers in a plain dict neither move nor train."""

from torch import nn

from training import train


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 4)
        heads = {name: nn.Linear(4, 4) for name in "ab"}
        self.heads = heads  # origin inexact: unregistered-module
        #: self.heads = nn.ModuleDict(heads)

    def forward(self, x):
        return sum(head(self.body(x)) for head in self.heads.values())  # site


result = train(Heads().cuda())
