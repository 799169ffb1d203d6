"""What healing costs when nothing is wrong: `python benchmarks/healing.py`.

Each figure is a ratio of the best times of interleaved rounds, on one thread.
"""

import contextlib
from collections.abc import Callable

import torch
from timing import EmptyMode, best_times, timer
from torch import nn

import samedevice


class Noise(nn.Module):
    def forward(self, x):
        return x + 0.1 * torch.randn(x.shape[-1], device=x.device)


def tiny_operations() -> None:
    x = torch.ones(4)
    for name, work in {"x + x": lambda: x + x, "F.relu(x)": lambda: nn.functional.relu(x)}.items():
        scopes = (contextlib.nullcontext, EmptyMode, samedevice.healing)
        plain, empty, healed = best_times([timer(work, 2000, scope) for scope in scopes], 40)
        print(
            f"{name}: plain {plain * 1e6:.2f} us, empty mode {empty * 1e6:.2f} us,"
            f" healing {healed * 1e6:.2f} us = {healed / empty:.2f}x the empty mode"
        )


def one_healed_submodule() -> None:
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 6), torch.randn(4, 32, 128)
    optimizer = torch.optim.SGD(encoder.parameters(), lr=1e-4)

    def stepper(noise: nn.Module) -> Callable[[], None]:
        def step() -> None:
            optimizer.zero_grad()
            encoder(noise(x)).square().mean().backward()
            optimizer.step()

        return step

    noises = (Noise(), samedevice.heal(Noise()))
    plain, healed = best_times([timer(stepper(noise), 1) for noise in noises], 60)
    print(f"training step: {plain * 1e3:.1f} ms; with one submodule healed {healed / plain:.3f}x")


if __name__ == "__main__":
    torch.set_num_threads(1)
    tiny_operations()
    one_healed_submodule()
