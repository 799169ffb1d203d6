"""The optimizer's state is no second fault."""

import io

import torch
from torch import nn

model = nn.Linear(4, 4).cuda()
optimizer = torch.optim.Adam(model.parameters())
for _ in range(3):
    optimizer.zero_grad()
    model(torch.ones(4).cuda()).square().sum().backward()  # site
    optimizer.step()
    torch.save(model.cpu().state_dict(), io.BytesIO())  # origin: moved-to-cpu
    #: torch.save(model.state_dict(), io.BytesIO())
result = model.weight
