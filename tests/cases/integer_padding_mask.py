"""Attention checks its masks in Python."""

import torch
from torch import nn

x = torch.randn(3, 4).cuda()
padding = torch.tensor([0, 0, 1])  # origin: dtype-mismatch
#: padding = torch.tensor([0, 0, 1]).bool()
result = nn.MultiheadAttention(4, 2).cuda()(x, x, x, padding.cuda())  # site
