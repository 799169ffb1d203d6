"""A GPU generator for a CPU draw."""

import torch

generator = torch.Generator("cuda").manual_seed(3)  # origin: wrong-generator
#: generator = torch.Generator().manual_seed(3)
result = torch.randperm(9, generator=generator).numpy().tolist()  # site
