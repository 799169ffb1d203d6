"""A bare `.cuda()` means the current GPU."""

import torch

x = torch.randn(2, 4).to("cuda:1")
mask = torch.ones(50, 2, 4).cuda()  # origin: wrong-gpu
#: mask = torch.ones(50, 2, 4).to(x.device)
result = mask * x  # site
