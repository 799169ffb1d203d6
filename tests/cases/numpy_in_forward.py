"""A NumPy table that enters `forward` through `from_numpy`."""

import numpy as np
import torch
from torch import nn

from training import train


class Scaled(nn.Linear):
    def forward(self, x):
        ramp = torch.from_numpy(np.arange(4, dtype="f4"))  # origin: cpu-tensor-in-forward
        #: ramp = torch.from_numpy(np.arange(4, dtype="f4")).to(x.device)
        return super().forward(x) * (ramp + 1).sqrt()  # site


result = train(Scaled(4, 4).cuda())
