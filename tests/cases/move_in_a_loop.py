"""Assigning to the loop's variable leaves the dict as it was."""

import torch
from torch import nn

model = nn.Bilinear(2, 2, 1).cuda()
batch = {"input1": torch.randn(3, 2), "input2": torch.randn(3, 2)}
for value in batch.values():
    value = value.cuda()  # origin: discarded-move
    #: batch = {name: tensor.cuda() for name, tensor in batch.items()}
result = model(**batch)  # site
