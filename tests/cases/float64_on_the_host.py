"""One tensor with the wrong device and the wrong dtype."""

import numpy as np
import torch
from torch import nn

x = torch.tensor(np.ones((2, 4)))  # origin: input-not-moved dtype-mismatch
#: x = torch.tensor(np.ones((2, 4))).float().cuda()
result = nn.Linear(4, 4).cuda()(x)  # site
