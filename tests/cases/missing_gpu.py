"""A GPU that the machine lacks."""

import torch

result = torch.zeros(2, device="cuda:5")  # site origin crashes: missing-gpu
#: result = torch.zeros(2, device="cuda:1")
