"""Lines that take their device from a stray input are right."""

import torch
from torch import nn


class Net(nn.Linear):
    def forward(self, x):
        shift, scale = torch.arange(4).to(x.device), torch.ones(4)
        if x.is_cuda:
            scale = scale.cuda()
        return (super().forward(x) + shift) * scale  # site


x = torch.ones(4)  # origin: input-not-moved
#: x = torch.ones(4).cuda()
result = Net(4, 4).cuda()(x)
