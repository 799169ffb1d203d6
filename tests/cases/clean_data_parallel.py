"""Replicas on two GPUs."""

from torch import nn

from training import train

result = train(nn.DataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).cuda()))
