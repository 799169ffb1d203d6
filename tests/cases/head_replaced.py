"""A layer of the user's own class, attached after the move."""

from torch import nn

from training import train


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))

    def forward(self, x):
        return self.layers(x)  # site


model = nn.Sequential(nn.Linear(4, 4), nn.Identity()).cuda()
model[1] = Head()  # origin: layer-added-after-move
#: model[1] = Head().cuda()
result = train(model)
