"""A cache filled by a first call, before the model moved."""

import torch
from torch import nn

from training import train


class Cached(nn.Linear):
    cache = None

    def forward(self, x):
        if self.cache is None:
            self.cache = torch.arange(4.0, device=x.device)  # origin: unregistered-tensor
        return super().forward(x) + self.cache  # site


model = Cached(4, 4)
model(torch.zeros(1, 4))
#: pass
result = train(model.cuda())
