"""What the commands share: their arguments, and their ways of refusing them."""

import argparse

USAGE_ERROR = 2
MOST_GPUS = 64


class UsageError(Exception):
    """Shown as one line, with exit status 2."""


def gpu_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MOST_GPUS:
        raise argparse.ArgumentTypeError(f"expected a number from 1 to {MOST_GPUS}, not {text!r}")
    return int(text)


def add_program_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-v", "--verbose", action="store_true", help="add PyTorch's own messages")
    parser.add_argument("-m", dest="is_module", action="store_true", help="PROGRAM is a module")
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="PROGRAM [ARGS...]",
        help="a script, a folder with __main__.py, or - for standard input; the rest is its own",
    )


def require_real_gpu() -> None:
    import torch

    if not torch.cuda.device_count():  # unlike `is_available`, this does not spoil later forks
        raise UsageError("no CUDA GPU was found; use `--virtual-gpus 1` to run on the CPU instead")
