"""A tensor to optimize, moved after `requires_grad`."""

import torch

image = torch.randn(4, requires_grad=True).cuda()  # origin: parameter-lost
#: image = torch.randn(4).cuda().requires_grad_()
optimizer = torch.optim.Adam([image], lr=0.1)  # site
for _ in range(3):
    optimizer.zero_grad()
    image.square().sum().backward()
    optimizer.step()
result = image
