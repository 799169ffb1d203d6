"""An optimizer that makes its state without a device."""

import torch
from torch import nn

from training import train


class Momentum(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if not self.state[p]:
                self.state[p]["speed"] = torch.zeros(p.shape)  # origin: tensor-without-device
                #: self.state[p]["speed"] = torch.zeros_like(p)
            self.state[p]["speed"].mul_(0.9).add_(p.grad)  # site
            p.sub_(self.state[p]["speed"], alpha=0.1)


model = nn.Linear(4, 4).cuda()
result = train(model, Momentum(model.parameters(), {}))
