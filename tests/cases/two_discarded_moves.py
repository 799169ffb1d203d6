"""Our own copies do not hide that the program dropped its."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

model, result = nn.Linear(4, 2).cuda(), 0
for x, y in DataLoader(TensorDataset(torch.randn(4, 4), torch.randint(2, (4,))), 2):
    x.cuda(), y.cuda()  # origin: discarded-move
    #: x, y = x.cuda(), y.cuda()
    logits = model(x)  # site
    result += F.cross_entropy(logits, y) + (logits.argmax(1) == y).sum()
