"""Random numbers. Virtual GPUs draw from the CPU's stream, so a run equals the one on the CPU."""

from dataclasses import replace
from typing import Any

import torch
from torch import Generator, Tensor

from samedevice.rules import messages
from samedevice.virtual.machine import Machine
from samedevice.watch.calls import Args, Call, Kwargs
from samedevice.watch.generators import WatchedGenerator, set_generator_state
from samedevice.watch.history import UNSURE, Place


class _GpuGenerator(WatchedGenerator):
    """A CPU generator that says it is on a GPU."""

    claimed: torch.device

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.claimed

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_generator, (self.claimed, self.get_state())


def _restore_generator(device: torch.device, state: Tensor) -> Generator:
    return torch.Generator(device).set_state(state)


class _DefaultGenerator(_GpuGenerator):
    """A GPU's default generator, which is the CPU's under another name."""

    def __getattribute__(self, name: str) -> Any:
        shared = name in ("get_state", "set_state", "manual_seed", "seed", "initial_seed")
        return getattr(torch.default_generator, name) if shared else super().__getattribute__(name)


def _gpu_generator(kind: type[_GpuGenerator], device: torch.device) -> Generator:
    generator = Generator.__new__(kind)
    generator.claimed = device
    return generator


def generator_on_any_device(func: Any, args: Args, kwargs: Kwargs) -> Generator:
    kind, device = args
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return _gpu_generator(_GpuGenerator, device) if device.type == "cuda" else func(kind, device)


def with_checked_generator(call: Call, place: Place) -> Call:
    """Raises if the call draws from a generator of another device type than its result's."""
    generator = call.kwargs.get("generator")
    if generator is None:
        generator = next((value for value in call.args if isinstance(value, Generator)), None)
    if generator is None or place is UNSURE:
        return call
    wanted, found = place.device.type, generator.device.type
    if wanted != found:
        raise RuntimeError(messages.WRONG_GENERATOR.format(wanted=wanted, found=found))
    if not isinstance(generator, _DefaultGenerator):
        return call
    if "generator" in call.kwargs:
        return call.with_keywords(generator=None)
    return replace(call, args=tuple(None if value is generator else value for value in call.args))


def simulate_generators(machine: Machine) -> None:
    patches, stream = machine.watch.patches, torch.default_generator

    def manual_seed(seed: int) -> None:
        stream.manual_seed(int(seed))

    def seed() -> None:
        stream.seed()

    def get_state(device: Any = None) -> Tensor:
        machine.initialize()
        return stream.get_state()

    def set_state(new_state: Tensor, device: Any = None) -> None:
        machine.watch.guard(set_generator_state, stream, new_state)

    functions: dict[str, Any] = {
        "manual_seed": manual_seed,
        "manual_seed_all": manual_seed,
        "seed": seed,
        "seed_all": seed,
        "initial_seed": lambda device=None: stream.initial_seed(),
        "get_rng_state": get_state,
        "set_rng_state": set_state,
    }
    for owner in filter(None, (torch.cuda, getattr(torch.accelerator, "random", None))):
        for name, function in functions.items():
            if hasattr(owner, name):
                patches.replace(owner, name, function)
    defaults = tuple(_gpu_generator(_DefaultGenerator, gpu.device) for gpu in machine.gpus)
    patches.set(torch.cuda, "default_generators", defaults)
