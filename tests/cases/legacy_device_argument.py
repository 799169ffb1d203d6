"""A legacy constructor cannot take a GPU."""

import torch

x = torch.ones(2).cuda()
weights = torch.Tensor([1, 2], device=x.device)  # site origin: legacy-constructor
#: weights = torch.tensor([1.0, 2.0], device=x.device)
result = x * weights
