"""The program expects the refusal, and handles it."""

import torch


def to_array(x):
    try:
        return x.numpy()
    except TypeError:
        return x.cpu().numpy()


result = to_array(torch.rand(3).cuda()).tolist()
