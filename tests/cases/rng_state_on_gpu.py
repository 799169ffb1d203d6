"""`map_location` has moved the saved random state too."""

import torch

state = torch.get_rng_state().cuda()
torch.rand(5)
torch.set_rng_state(state)  # site origin: gpu-tensor-on-host
#: torch.set_rng_state(state.cpu())
result = torch.rand(2)
