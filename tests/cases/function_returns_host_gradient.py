"""A custom Function with an input that is not a tensor."""

import torch


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, strength, x):
        ctx.strength = strength
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return None, torch.full(gradient.shape, -ctx.strength)  # origin: gradient-on-wrong-device
        #: return None, torch.full_like(gradient, -ctx.strength)


x = torch.randn(4).cuda().requires_grad_()
Reverse.apply(0.5, x * 2).sum().backward()  # site
result = x.grad
