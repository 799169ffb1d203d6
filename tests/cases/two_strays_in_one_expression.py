"""Two CPU tensors of one function meet first. One edit mends both."""

import torch

x = torch.rand(3, 2).cuda()
steps = torch.arange(3.0)  # origin: tensor-without-device
rates = torch.linspace(1, 2, 2)
result = x * torch.outer(steps, rates)  # site
#: result = x * torch.outer(steps, rates).to(x.device)
