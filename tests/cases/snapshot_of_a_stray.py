"""In the fixed program `.cpu()` copies, so it must when healed."""

import torch
from torch import nn

model = nn.Linear(4, 4)  # origin: model-not-moved
#: model = nn.Linear(4, 4).cuda()
model(torch.ones(4).cuda())  # site
best = {name: value.cpu() for name, value in model.state_dict().items()}
nn.init.zeros_(model.weight)
result = best
