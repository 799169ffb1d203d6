"""Uploads to a GPU while it computes. Each wait and record here is needed, and no other is."""

from typing import NamedTuple

import torch
from torch import Tensor


class Upload(NamedTuple):
    tensors: list[Tensor]
    done: torch.cuda.Event


class SideStream:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._default: torch.cuda.Stream | None = None

    @property
    def stream(self) -> torch.cuda.Stream:
        """One for all epochs, since the allocator keeps a pool of memory for each stream."""
        default = torch.cuda.default_stream(self.device)
        # A loader may outlive a virtual GPU, whose streams are of no use on the next device.
        if type(default) is not type(self._default) or default != self._default:
            self._default, self._stream = default, torch.cuda.Stream(self.device)
        return self._stream

    def start(self, tensors: list[Tensor], are_ours: bool) -> Upload:
        """Begin to copy. A pinned source is read later, so it must be one that nobody changes."""
        stream = self.stream
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            sources = [t if are_ours and t.is_pinned() else _pinned_copy(t) for t in tensors]
            copies = [source.to(self.device, non_blocking=True) for source in sources]
            return Upload(copies, stream.record_event())

    def hand_over(self, upload: Upload) -> None:
        """Make the copies safe to use, and to drop, on the current stream."""
        consumer = torch.cuda.current_stream(self.device)
        consumer.wait_event(upload.done)
        for tensor in upload.tensors:
            # Else a later upload could take its memory while the consumer's kernels still read it.
            tensor.record_stream(consumer)


def _pinned_copy(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)
