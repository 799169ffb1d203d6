"""An optimizer may keep its state on the host."""

import torch
from torch import nn

from training import train


class Offloaded(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            speed = self.state[p].setdefault("speed", torch.zeros(p.shape))
            p.sub_(speed.mul_(0.9).add_(p.grad.cpu()).to(p.device), alpha=0.1)


model = nn.Linear(4, 4).cuda()
result = train(model, Offloaded(model.parameters(), {}))
