"""Runs a call on copies of its tensors, so that originals, aliases and gradients stay right.

Copies are never cached: `.data`, NumPy and fused kernels write without leaving a trace.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from samedevice.faults.placement import follows_from_a_repair, operands_of
from samedevice.faults.records import Fault
from samedevice.watch.calls import Call, map_tensors, rows_of, tensors_in
from samedevice.watch.roles import Device

# The positions of running statistics, which these kernels update although no name says so.
_HIDDEN_WRITES = dict.fromkeys(
    ("batch_norm", "native_batch_norm", "_native_batch_norm_legit", "instance_norm"), slice(3, 5)
)


def _lend(call: Call, device: torch.device) -> Call:
    """The call with differentiable copies of its operands. A tensor given twice stays one."""
    copies = {id(tensor): tensor.to(device) for tensor in operands_of(call)}
    return call.with_tensors(lambda tensor: copies.get(id(tensor), tensor))


def bring_together(fault: Fault, device: Device) -> Any:
    call, home = fault.call, fault.device
    assert home is not None
    if call.name == "__getitem__":
        # The table may be a whole dataset, so the index goes to it and only the result moves.
        found = _lend(call, call.args[0].device).run()
        return found if found.is_cpu and device.settle(found, home) else found.to(home)
    # A target stays where it is: a write to a copy would be lost to its views and aliases.
    targets = call.targets or (call.tensors[:1] if call.name == "grad=" else [])
    lent = _lend(call, targets[0].device if targets else home)
    if not targets and follows_from_a_repair(fault):
        for original, copy in zip(call.tensors, lent.tensors, strict=True):
            if copy is not original and not isinstance(original, nn.Parameter):
                device.settle(copy, home)  # the result is then as provisional as the inputs
    result = lent.run()
    written = slice(None) if call.name.startswith("_fused_") else _HIDDEN_WRITES.get(call.name)
    originals = [*tensors_in(call.args[written] if written else ()), *call.targets]
    copies = [*tensors_in(lent.args[written] if written else ()), *lent.targets]
    for original, copy in zip(originals, copies, strict=True):
        if copy is not original:
            original.data.copy_(copy)  # like the kernel, this leaves the version counter alone
    for target in call.targets:
        if target.is_cpu:
            device.settle(target, home)  # so that the faults behind this one come to light
    return result


def run_by_rows(fault: Fault, _: Device) -> Any:
    """Each position of a `_foreach_` call is then refused, and repaired, like any other call."""
    call = fault.call
    results = [replace(call, args=row).run() for row in rows_of(call.args)]
    if results[0] is None:
        return None
    return call.args[0] if call.targets else type(results[0])(tensors_in(results))


def run_elsewhere(call: Call, there: torch.device, home: torch.device) -> Any:
    """Run the whole call on another device, and bring the result home."""
    lent = _lend(call, there)
    if "device" in call.kwargs or not call.tensors:
        lent = lent.with_keywords(device=there)
    result = lent.run()
    for target, copy in zip(call.targets, lent.targets, strict=True):
        (target if target.shape == copy.shape else target.resize_(copy.shape)).copy_(copy)
    if len(call.targets) == 1:
        return call.targets[0]

    def bring_home(tensor: Tensor) -> Tensor:
        if call.kwargs.get("requires_grad"):
            return tensor.detach().to(home).requires_grad_()
        return tensor.to(home)

    return map_tensors(bring_home, result)
