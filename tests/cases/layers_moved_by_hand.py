"""Each hidden layer was moved, so nothing raises and nothing trains."""

from torch import nn

from training import train


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = nn.Linear(4, 4)
        self.layers = [nn.Linear(4, 4).cuda()]  # warning: unregistered-module
        #: self.layers = nn.ModuleList([nn.Linear(4, 4)])

    def forward(self, x):
        return self.last(self.layers[0](x))


result = train(Stack().cuda())
