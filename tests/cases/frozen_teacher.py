"""A hidden layer that is not meant to train is healed exactly."""

from torch import nn

from training import train


class Student(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.teacher = [nn.Linear(4, 4).requires_grad_(False)]  # origin: unregistered-module
        #: self.teacher = [nn.Linear(4, 4).requires_grad_(False).cuda()]

    def forward(self, x):
        return super().forward(x) - self.teacher[0](x)  # site


result = train(Student().cuda())
