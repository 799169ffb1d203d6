"""Someone else's model makes CPU tensors in its methods. One line heals it, unedited.

python examples/heal_a_model.py
"""

import contextlib

import torch
from torch import nn

import samedevice


class TheirDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(2, 4)

    def forward(self, code):
        return self.out(code + 0.1 * torch.randn(code.shape))

    def sample(self, count):
        return self(torch.randn(count, 2))


with contextlib.nullcontext() if torch.cuda.is_available() else samedevice.virtual_gpus():
    model = samedevice.heal(TheirDecoder().cuda())
    model(torch.zeros(8, 2, device="cuda")).sum().backward()
    print("samples on", model.sample(3).device)
