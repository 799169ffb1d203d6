"""Layers in a plain list neither move nor train. One line registers them.

python examples/adopt_a_list.py
"""

import contextlib

import torch
from torch import nn

import samedevice


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = [nn.Embedding(size, 3) for size in (5, 7)]
        self.score = nn.Linear(6, 1)

    def forward(self, columns):
        parts = [table(column) for table, column in zip(self.tables, columns, strict=True)]
        return self.score(torch.cat(parts, dim=1))


with contextlib.nullcontext() if torch.cuda.is_available() else samedevice.virtual_gpus():
    model = Ranker().cuda()
    print(samedevice.where(model))

    model = samedevice.adopt(model, "cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  # after `adopt`
    batch = samedevice.move([torch.tensor([0, 4]), torch.tensor([6, 1])], "cuda")
    model(batch).sum().backward()
    optimizer.step()
    print("trained:", *(name for name, _ in model.named_parameters()))
