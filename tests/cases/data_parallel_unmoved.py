"""`DataParallel` checks in Python where the model is."""

import torch
from torch import nn

model = nn.DataParallel(nn.Linear(4, 4), [0, 1])  # origin: model-not-moved
#: model = nn.DataParallel(nn.Linear(4, 4), [0, 1]).cuda()
result = model(torch.randn(4, 4).cuda())  # site
