"""Under autocast, -1e9 does not fit."""

import torch

x = torch.randn(2, 2).cuda()
with torch.autocast("cuda"):
    scores = x @ x
    result = scores.masked_fill(x > 0, -1e9)  # site origin: dtype-mismatch
    #: result = scores.masked_fill(x > 0, torch.finfo(scores.dtype).min)
