"""Time `move` against accelerate's `send_to_device`, in one interleaved run.

python benchmarks/move.py [DEVICE ...]     # needs accelerate; by default meta and cpu
"""

import sys
import timeit
from functools import partial

import torch
from accelerate.utils import send_to_device

from samedevice.objects.move import move

ROUNDS = 60


def batches():
    def tensor():
        return torch.ones(8, 16)

    yield "3 tensors", {"ids": tensor(), "mask": tensor(), "labels": tensor()}, 200
    yield "200 tensors", [{name: tensor() for name in "abcd"} for _ in range(50)], 5
    names = [f"{index}.png" for index in range(256)]
    yield "2 tensors, 256 strings", {"image": tensor(), "label": tensor(), "names": names}, 20


def microseconds(movers, calls):
    """The best round of each mover. They take turns, so that a busy machine slows all alike."""
    rounds = [[timeit.timeit(mover, number=calls) for mover in movers] for _ in range(ROUNDS)]
    return [min(times) / calls * 1e6 for times in zip(*rounds, strict=True)]


def main(devices):
    print(f"{'batch':<24}{'to':<22}{'accelerate':>12}{'move':>12}{'speed-up':>10}")
    for name, batch, calls in batches():
        for device in [*devices, *map(torch.device, devices)]:
            movers = [partial(mover, batch, device) for mover in (send_to_device, move)]
            theirs, ours = microseconds(movers, calls)
            print(f"{name:<24}{device!r:<22}{theirs:>9.1f} us{ours:>9.1f} us{theirs / ours:>9.2f}x")


if __name__ == "__main__":
    main(sys.argv[1:] or ["meta", "cpu"])
