"""A bank of features kept on the host meets a GPU query."""

import torch

features = torch.randn(5, 4).cuda()
bank = [features.cpu()]  # origin: moved-to-cpu
#: bank = [features]
result = features @ torch.cat(bank).T  # site
