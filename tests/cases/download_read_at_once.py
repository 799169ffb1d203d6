"""A non-blocking download has not arrived when the call returns."""

import torch

scores = torch.randn(8).cuda()
copy = scores.to("cpu", non_blocking=True)  # origin inexact: read-before-download
#: copy = scores.to("cpu")
result = copy.max()  # site
