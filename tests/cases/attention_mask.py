"""The fault lies deep inside a Python function, after a random draw."""

import torch
from torch import nn

attention = nn.MultiheadAttention(4, 2, dropout=0.5).cuda()
x = torch.randn(3, 4).cuda()
mask = nn.Transformer.generate_square_subsequent_mask(3)  # origin: input-not-moved
#: mask = nn.Transformer.generate_square_subsequent_mask(3, "cuda")
result = attention(x, x, x, attn_mask=mask), torch.rand(2)  # site
