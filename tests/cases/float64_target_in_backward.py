"""This loss takes the target, and its backward does not."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

target = torch.from_numpy(np.ones(4))  # origin crashes: dtype-mismatch
#: target = torch.from_numpy(np.ones(4)).float()
result = F.huber_loss(nn.Linear(4, 4).cuda()(torch.ones(4).cuda()), target.cuda())
result.backward()  # site
