"""A side stream reads what the default stream may still be writing."""

import torch

side = torch.cuda.Stream()
features = torch.randn(8, 8).cuda().tanh()
#: features = torch.randn(8, 8).cuda().tanh(); side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):  # origin inexact: stream-race
    result = features.mean()  # site
side.synchronize()
