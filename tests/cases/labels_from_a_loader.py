"""The loop moves the inputs and forgets the labels."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

model = nn.Linear(4, 3).cuda()
rows = TensorDataset(torch.randn(8, 4), torch.randint(3, (8,)))
result = 0
for x, labels in DataLoader(rows, batch_size=4):  # origin: input-not-moved
    #: for x, labels in ((x, y.cuda()) for x, y in DataLoader(rows, batch_size=4)):
    result += F.cross_entropy(model(x.cuda()), labels)  # site
