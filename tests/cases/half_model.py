"""A float32 input for a half-precision model."""

import torch
from torch import nn

model = nn.Linear(4, 4).cuda().half()
x = torch.randn(2, 4)  # origin: dtype-mismatch
#: x = torch.randn(2, 4).half()
result = model(x.cuda())  # site
