"""A 0-dim total may be an operand, but not a target."""

import torch

total = torch.tensor(0.0)  # origin: tensor-without-device
#: total = torch.tensor(0.0).cuda()
for _ in range(3):
    total += torch.rand(3).cuda().sum()  # site
result = total
