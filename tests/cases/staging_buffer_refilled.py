"""A pinned buffer is read some time after its non-blocking upload was called."""

import torch

staging, result = torch.empty(4, pin_memory=True), []
for chunk in torch.randn(3, 4):
    staging.copy_(chunk)  # site
    #: staging = chunk.pin_memory()
    result.append(staging.cuda(non_blocking=True))  # origin inexact: pinned-buffer-reused
