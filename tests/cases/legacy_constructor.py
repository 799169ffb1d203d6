"""`torch.FloatTensor` makes a CPU tensor."""

import torch

noise = torch.FloatTensor(3).normal_()  # origin: tensor-without-device
#: noise = torch.FloatTensor(3).normal_().cuda()
result = torch.ones(3).cuda() * noise  # site
