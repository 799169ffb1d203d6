"""Multiplying by an array is one fault, and not two."""

import numpy as np
import torch

x = torch.rand(3).cuda()
result = x.double() + x * np.arange(3.0)  # site origin: gpu-tensor-on-host
#: result = x.double() + x * torch.arange(3.0).double().cuda()
