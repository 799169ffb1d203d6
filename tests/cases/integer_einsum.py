"""CUDA has no integer matrix product."""

import torch

counts = torch.randint(5, (3, 3)).cuda()
result = torch.einsum("ij,jk->ik", counts, counts)  # site origin: no-cuda-kernel
#: result = torch.einsum("ij,jk->ik", counts.float(), counts.float()).long()
