"""Move batches to the model's GPU, transform them there, and read the same data again in order.

python examples/wrapped_loader.py
"""

import contextlib

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samedevice


def scale(batch):
    pixels, ids = batch
    return pixels.float().div_(255), ids


def add_noise(batch):
    pixels, ids = batch
    return pixels + 0.01 * torch.randn_like(pixels), ids


def main():
    pixels = torch.randint(256, (12, 16), dtype=torch.uint8)
    loader = DataLoader(TensorDataset(pixels, torch.arange(12)), batch_size=4, shuffle=True)
    model = nn.Linear(16, 16).to(torch.cuda.device_count() - 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    for inputs, _ in samedevice.DeviceLoader(loader, model, transforms=[scale, add_noise]):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs).backward()
        optimizer.step()

    in_order = samedevice.DeviceLoader(loader, model, transforms=[scale], sampler="sequential")
    ids = torch.cat([ids for _, ids in in_order])
    print(ids.tolist(), "on", ids.device)


if __name__ == "__main__":
    with contextlib.nullcontext() if torch.cuda.is_available() else samedevice.virtual_gpus(2):
        main()
