"""Makes gloo give NCCL's values, where the two differ."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from samedevice.compat.distributed import GATHERS_INTO_ONE, SCATTERS_FROM_ONE
from samedevice.watch.calls import Args, Kwargs


def carry(method: Any, group: Any, args: Args, kwargs: Kwargs) -> Any:
    """`method(group, *args, **kwargs)`, for a method of `ProcessGroup`."""
    match method.__name__, args:
        case name, (Tensor() as output, Tensor() as source, *rest) if name in (
            *GATHERS_INTO_ONE,
            *SCATTERS_FROM_ONE,
        ):
            # NCCL counts elements, and gloo compares shapes.
            if output.is_contiguous():
                args = (output.view(-1), source.reshape(-1), *rest)
        case "allgather", ([list() as outputs], [Tensor() as source], *_):
            if any(output.shape != source.shape for output in outputs):
                return _gather_unevenly(group, outputs, source)
        case "reduce", ([Tensor() as source], options) if options.rootRank != group.rank():
            args = ([source.detach().clone()], options)  # gloo leaves partial sums in it
    return method(group, *args, **kwargs)


def _gather_unevenly(group: Any, outputs: list[Tensor], source: Tensor) -> Any:
    own, work = outputs[group.rank()], None
    own.detach().copy_(source.reshape(own.shape))
    for rank, output in enumerate(outputs):
        options = dist.BroadcastOptions()
        options.rootRank = rank
        work = group.broadcast([output], options)
        work.wait()
    return work
