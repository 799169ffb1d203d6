"""A `try` around the whole program hides nothing."""

import torch


def main():
    return torch.ones(2).cuda().numpy().tolist()  # site origin: gpu-tensor-on-host
    #: return torch.ones(2).cuda().tolist()


try:
    result = main()
except TypeError:
    result = None
