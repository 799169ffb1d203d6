"""A CPU generator for a GPU draw."""

import torch

generator = torch.Generator().manual_seed(3)  # origin: wrong-generator
#: generator = torch.Generator("cuda").manual_seed(3)
noise = torch.randn(4, device="cuda", generator=generator)  # site
result = noise, torch.empty(3).cuda().uniform_(generator=generator)
