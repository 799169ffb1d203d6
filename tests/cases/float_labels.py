"""Float class labels are reported, and never cast."""

import torch
import torch.nn.functional as F

labels = torch.tensor([0.0, 2.0])  # origin crashes: dtype-mismatch
#: labels = torch.tensor([0, 2])
result = F.cross_entropy(torch.rand(2, 3).cuda(), labels.cuda())  # site
