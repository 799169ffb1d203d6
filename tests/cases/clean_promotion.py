"""Without workers, mixed dtypes are promoted and nothing is lost."""

import torch
from torch.utils.data import DataLoader

samples = [torch.tensor([7], dtype=torch.uint8), torch.tensor([300], dtype=torch.int16)]
result = next(iter(DataLoader(samples, batch_size=2))).cuda()
