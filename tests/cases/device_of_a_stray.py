"""What follows a stray's device is not a second fault."""

import torch
from torch import nn


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(9, 4), nn.Embedding(9, 4)

    def forward(self, tokens):
        words = self.words(tokens)  # site
        return words + self.places(torch.arange(len(tokens), device=tokens.device))


model = Positions().cuda()
tokens = torch.tensor([3, 1, 4])  # origin: input-not-moved
#: tokens = torch.tensor([3, 1, 4]).cuda()
result = model(tokens)
