"""Adagrad makes its state when it is built."""

import torch
from torch import nn

model = nn.Linear(4, 4)
#: model = nn.Linear(4, 4).cuda()
optimizer = torch.optim.Adagrad(model.parameters(), foreach=True)
model.cuda()  # origin: optimizer-state-left-behind
model(torch.randn(2, 4).cuda()).sum().backward()
optimizer.step()  # site
result = model.weight
