"""CUDA's autocast bans this loss."""

import torch
from torch import nn

with torch.autocast("cuda"):
    chance = nn.Linear(4, 1).cuda()(torch.randn(4).cuda()).sigmoid()
    result = nn.BCELoss()(chance, torch.ones(1).cuda())  # site origin inexact: unsafe-autocast
    #: result = nn.BCEWithLogitsLoss()(chance.logit(), torch.ones(1).cuda())
