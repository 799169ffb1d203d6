"""The new head moves, and never trains."""

import torch
from torch import nn

from training import train

model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 9)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model[1] = nn.Linear(4, 4).cuda()  # warning: missing-from-optimizer
#: optimizer.add_param_group({"params": model.append(nn.Linear(9, 4).cuda())[2].parameters()})
result = train(model, optimizer)
