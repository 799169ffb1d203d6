"""The gradient that starts a backward pass."""

import torch

x = torch.randn(4).cuda().requires_grad_()
seed = torch.ones(4)  # origin: gradient-on-wrong-device
#: seed = torch.ones(4).cuda()
result = torch.autograd.grad(x.exp(), x, seed)  # site
