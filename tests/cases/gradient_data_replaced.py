"""`.data =` moves a gradient too."""

import torch

weight = torch.ones(4).cuda().requires_grad_()
weight.sum().backward()
weight.grad.data = torch.full((4,), 2.0)  # origin: tensor-without-device
#: weight.grad.data = torch.full((4,), 2.0).cuda()
torch.optim.SGD([weight], lr=0.1).step()  # site
result = weight
