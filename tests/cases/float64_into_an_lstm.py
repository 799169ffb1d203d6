"""A recurrent layer checks the dtype in Python."""

import numpy as np
import torch
from torch import nn

x = torch.from_numpy(np.ones((2, 3)))  # origin: dtype-mismatch
#: x = torch.from_numpy(np.ones((2, 3))).float()
result = nn.LSTM(3, 4).cuda()(x.cuda())[0]  # site
