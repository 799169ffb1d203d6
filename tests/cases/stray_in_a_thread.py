"""Threads are watched too."""

from concurrent.futures import ThreadPoolExecutor

import torch


def scale(x):
    return x * torch.arange(3)  # site origin: tensor-without-device
    #: return x * torch.arange(3).cuda()


with ThreadPoolExecutor(2) as pool:
    result = list(pool.map(scale, torch.rand(4, 3).cuda()))
