"""NumPy reads a list of GPU scalars."""

import numpy as np
import torch

losses = [torch.rand(3).cuda().sum() for _ in range(3)]
result = torch.tensor(np.mean(losses))  # site origin: gpu-tensor-on-host
#: result = torch.tensor(np.mean([loss.cpu() for loss in losses]))
