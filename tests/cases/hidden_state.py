"""A recurrent layer's first state, made by a method."""

import torch
from torch import nn

from training import train


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4)

    def start(self):
        return torch.zeros(1, 4), torch.zeros(1, 4)  # origin: cpu-tensor-in-forward
        #: return torch.zeros(1, 4, device="cuda"), torch.zeros(1, 4, device="cuda")

    def forward(self, x):
        return self.lstm(x, self.start())[0]  # site


result = train(Reader().cuda())
