"""Binary labels must be floats."""

import torch
import torch.nn.functional as F

labels = torch.randint(2, (4,))  # origin: dtype-mismatch
#: labels = torch.randint(2, (4,)).float()
result = F.binary_cross_entropy(torch.rand(4).cuda(), labels.cuda())  # site
