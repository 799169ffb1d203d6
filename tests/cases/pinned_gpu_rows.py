"""A dataset that lives on the GPU cannot be pinned."""

import torch
from torch.utils.data import DataLoader

rows = torch.randn(4, 3).cuda()  # origin: pinned-gpu-tensor
#: rows = torch.randn(4, 3)
result = [batch.cuda() for batch in DataLoader(rows, batch_size=2, pin_memory=True)]  # site
