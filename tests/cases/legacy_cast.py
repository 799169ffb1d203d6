"""A cast to a legacy type, which also moves to the CPU."""

import torch
import torch.nn.functional as F

logits = torch.randn(5, 3).cuda()
labels = torch.tensor([0.0, 1, 2, 1, 0]).cuda()
labels = labels.type(torch.LongTensor)  # origin: tensor-without-device
#: labels = labels.long()
result = F.cross_entropy(logits, labels)  # site
