"""The handler was meant for a singular matrix."""

import torch

matrix = torch.eye(3)  # warning: tensor-without-device
#: matrix = torch.eye(3).cuda()
try:
    result = torch.linalg.solve(matrix, torch.ones(3).cuda())
except RuntimeError:
    result = torch.zeros(3)
