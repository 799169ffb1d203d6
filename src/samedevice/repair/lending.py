"""Runs a call on copies of its tensors, so that originals, aliases and gradients stay right.

Copies are never cached: `.data`, NumPy and fused kernels write without leaving a trace.
"""

from typing import Any

import torch
from torch import Tensor, nn

from samedevice.faults.placement import follows_from_a_repair, operands_of
from samedevice.faults.records import Fault
from samedevice.watch.calls import Call, map_tensors, tensors_in
from samedevice.watch.history import CPU, lent_copy, mark_as_stray
from samedevice.watch.roles import Device

_LOOKUPS = ("__getitem__", "embedding")


def _lend(call: Call, device: torch.device) -> Call:
    """The call with differentiable copies of its operands. A tensor given twice stays one."""
    copies = {id(tensor): lent_copy(tensor, device) for tensor in operands_of(call)}
    return call.with_tensors(lambda tensor: copies.get(id(tensor), tensor))


def run_on_copies(call: Call, changed: Call) -> Any:
    """Run `changed` in place of `call`, and pass on what it writes to the original tensors."""
    result = changed.run()
    originals = {}
    for original, copy in zip(call.written, changed.written, strict=True):
        if copy is not original:
            originals[id(copy)] = original
            if original.shape != copy.shape:
                original.resize_(copy.shape)
            is_target = any(original is target for target in call.targets)
            # Like the kernel, leave the version counter of running statistics alone.
            (original if is_target else original.data).copy_(copy)
    return map_tensors(lambda tensor: originals.get(id(tensor), tensor), result)


def bring_together(fault: Fault, device: Device) -> Any:
    call, home = fault.call, fault.device
    assert home is not None
    if call.name in _LOOKUPS and call.tensors[0].is_cpu:
        # The table may be huge or want sparse gradients. The index goes to it, the result moves.
        mark_as_stray(call.tensors[0])
        found = _lend(call, CPU).run()
        if call.name == "__getitem__" and device.settle(found, home):
            return found
        return found.to(home)
    # A target stays where it is: a write to a copy would be lost to its views and aliases.
    lent = _lend(call, call.targets[0].device if call.targets else home)
    if not call.targets and follows_from_a_repair(fault):
        for original, copy in zip(call.tensors, lent.tensors, strict=True):
            if copy is not original and not isinstance(original, nn.Parameter):
                device.settle(copy, home)  # the result is then as provisional as the inputs
    result = run_on_copies(call, lent)
    for target in call.targets:
        # Moving it for good brings the faults behind this one to light.
        if target.is_cpu and not device.settle(target, home):
            mark_as_stray(target)
    return result


def run_by_rows(fault: Fault, _: Device) -> Any:
    """Each position of a `_foreach_` call is then refused, and repaired, like any other call."""
    call = fault.call
    results = [row.run() for row in call.rows]
    return None if results[0] is None else type(results[0])(tensors_in(results))


def run_elsewhere(call: Call, there: torch.device, home: torch.device) -> Any:
    """Run the whole call on another device, and bring the result home."""
    lent = _lend(call, there)
    if "device" in call.kwargs or not call.tensors:
        lent = lent.with_keywords(device=there)
    result = run_on_copies(call, lent)
    if call.targets:
        return result

    def bring_home(tensor: Tensor) -> Tensor:
        if call.kwargs.get("requires_grad"):
            return tensor.detach().to(home).requires_grad_()
        return tensor.to(home)

    return map_tensors(bring_home, result)
