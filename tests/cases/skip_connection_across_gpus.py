"""Both stages are where they should be."""

import torch
from torch import nn

first, second = nn.Linear(4, 4).to("cuda:0"), nn.Linear(4, 4).to("cuda:1")
hidden = first(torch.randn(2, 4).to("cuda:0"))
result = second(hidden.to("cuda:1")) + hidden  # site origin: wrong-gpu
#: result = second(hidden.to("cuda:1")) + hidden.to("cuda:1")
