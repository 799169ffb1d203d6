"""A layer built in `forward` and given its weights there is not meant to train."""

from torch import nn

from training import train


class Smoothed(nn.Linear):
    def forward(self, x):
        blur = nn.Linear(4, 4, bias=False).to(x.device)
        blur.weight.data.fill_(0.25)
        return blur(super().forward(x))


result = train(Smoothed(4, 4).cuda())
