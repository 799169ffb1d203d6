"""A tensor hook that returns a CPU gradient."""

import torch


def clip(gradient):
    return gradient.cpu().clamp(-0.1, 0.1)  # origin: gradient-on-wrong-device
    #: return gradient.clamp(-0.1, 0.1)


x = torch.randn(4).cuda().requires_grad_()
y = x * 3
y.register_hook(clip)
y.square().sum().backward()  # site
result = x.grad
