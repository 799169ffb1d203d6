"""A teacher copied before the student moved, updated by a list operation."""

import copy

import torch
from torch import nn

from training import train

student = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
teacher = copy.deepcopy(student)  # origin: model-not-moved
#: teacher = copy.deepcopy(student).cuda()
train(student.cuda())
with torch.no_grad():
    torch._foreach_lerp_(list(teacher.parameters()), list(student.parameters()), 0.5)  # site
result = teacher[0].weight, teacher[1].bias
