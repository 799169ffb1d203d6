"""A total meant for the host is one fault, however it is used later."""

import torch

counts = torch.tensor([2.0, 4.0, 8.0])
total = torch.zeros(3)  # origin: tensor-without-device
for _ in range(3):
    total += torch.rand(3).cuda()  # site
    #: total += torch.rand(3).cuda().cpu()
result = torch.tensor((total / counts).numpy())
