"""The program tries things to learn what the machine can do."""

import numpy as np
import torch


def to_array(x):
    return np.asarray(x)


count, multiplies, x = 0, True, torch.ones(2, 2, dtype=torch.int64).cuda()
for index in range(4):
    try:
        torch.zeros(1, device=f"cuda:{index}")
        count += 1
    except RuntimeError:
        break
try:
    x @ x
except Exception:
    multiplies = False
try:
    array = to_array(x)
except TypeError:
    array = to_array(x.cpu())
array += 1
assert (count, multiplies) == (2, False)
result = array.tolist()
