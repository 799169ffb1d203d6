"""NumPy's default dtype reaches a float32 model."""

import numpy as np
import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 4), nn.ReLU()).cuda()
x = torch.from_numpy(np.arange(8.0).reshape(2, 4))  # origin: dtype-mismatch
#: x = torch.from_numpy(np.arange(8.0).reshape(2, 4)).float()
result = model((torch.ones(2, 4) * x).cuda())  # site
