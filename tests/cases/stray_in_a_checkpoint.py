"""The fault comes up again when the block is recomputed."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from training import train


class Block(nn.Linear):
    def body(self, x):
        shift = torch.ones(4)  # origin: cpu-tensor-in-forward
        #: shift = torch.ones(4, device=x.device)
        return F.dropout(F.linear(x, self.weight, self.bias) * shift).tanh()  # site

    def forward(self, x):
        return checkpoint(self.body, x, use_reentrant=False)


result = train(Block(4, 4).cuda())
