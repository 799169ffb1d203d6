"""The moved copy is thrown away, and the original is reshaped."""

import torch
from torch import nn

x = torch.randn(8)
x.cuda()  # origin: discarded-move
#: x = x.cuda()
result = nn.Linear(4, 2).cuda()(x.view(2, 4) / 2)  # site
