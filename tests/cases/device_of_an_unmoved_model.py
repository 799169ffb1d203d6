"""The input follows a model that never moved."""

import torch
import torch.nn.functional as F
from torch import nn

model = nn.Linear(4, 3)  # origin: model-not-moved
#: model = nn.Linear(4, 3).cuda()
x = torch.randn(2, 4).to(next(model.parameters()).device)
result = F.cross_entropy(model(x), torch.tensor([0, 1]).cuda())  # site
