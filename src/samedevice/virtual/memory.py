"""Memory statistics: the bytes of live virtual tensors. There is no caching allocator."""

from collections import Counter
from typing import Any, ClassVar
from weakref import WeakSet

import torch

from samedevice.virtual.machine import Gpu, Machine

TOTAL_MEMORY = 80 << 30
_POOLS = ("allocated", "active", "requested", "reserved")
_NEVER = {"num_alloc_retries": 0, "num_ooms": 0}


class Meter:
    """The peak of each GPU since some moment. The program and each open report have their own."""

    def __init__(self, memory: "Memory") -> None:
        self._memory = memory
        self.highest: Counter[int] = Counter()

    def peaks(self) -> Counter[int]:
        self._memory.update_meters()
        return self.highest


class Memory:
    active: "ClassVar[Memory | None]" = None

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._meters: WeakSet[Meter] = WeakSet()
        self._programs = self.meter()

    def meter(self) -> Meter:
        self.update_meters()
        self._meters.add(meter := Meter(self))
        return meter

    def update_meters(self) -> None:
        for gpu in self._machine.gpus:
            peak, gpu.peak = gpu.peak, gpu.allocated
            for meter in self._meters:
                meter.highest[gpu.index] = max(meter.highest[gpu.index], peak)

    def _measured(self, device: Any) -> Gpu:
        """Autograd makes gradients out of our sight. Each counts once it has been looked at."""
        for model in self._machine.watch.registry.models:
            for parameter in model.parameters():
                if type(parameter) is torch.nn.Parameter:
                    _ = parameter.grad
        return self._machine.named_gpu(device)

    def nested_stats(self, device: Any = None) -> dict[str, Any]:
        gpu = self._measured(device)
        sizes = {"current": gpu.allocated, "peak": self._programs.peaks()[gpu.index]}
        return {**{f"{pool}_bytes": {"all": dict(sizes)} for pool in _POOLS}, **_NEVER}

    def stats(self, device: Any = None) -> dict[str, int]:
        sizes = self.nested_stats(device)["allocated_bytes"]["all"].items()
        return {f"{pool}_bytes.all.{when}": n for pool in _POOLS for when, n in sizes} | _NEVER

    def summary(self, device: Any = None, abbreviated: bool = False) -> str:
        gpu = self._measured(device)
        peak = self._programs.peaks()[gpu.index]
        return f"virtual {gpu.device}: {gpu.allocated} bytes in live tensors, {peak} at the peak"

    def free_and_total(self, device: Any = None) -> tuple[int, int]:
        return max(0, TOTAL_MEMORY - self._measured(device).allocated), TOTAL_MEMORY

    def reset_peak(self, device: Any = None) -> None:
        gpu = self._measured(device)
        self._programs.peaks()[gpu.index] = gpu.allocated


def simulate_memory(machine: Machine) -> None:
    patches, memory = machine.watch.patches, Memory(machine)
    patches.set(Memory, "active", memory)
    functions: dict[str, Any] = {
        "memory_stats": memory.stats,
        "memory_stats_as_nested_dict": memory.nested_stats,
        "memory_summary": memory.summary,
        "mem_get_info": memory.free_and_total,
        "get_memory_info": memory.free_and_total,
        "reset_peak_memory_stats": memory.reset_peak,
    }
    for owner in (torch.cuda, torch.accelerator):
        for name, function in functions.items():
            if hasattr(owner, name):
                patches.replace(owner, name, function)
