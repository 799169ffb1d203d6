"""The cause of each symptom."""

from collections.abc import Callable
from dataclasses import replace

import torch

from samedevice.compat.tensors import dtype_name
from samedevice.diagnosis import batch_causes, loader_causes
from samedevice.diagnosis.case import Case
from samedevice.diagnosis.cause import Cause
from samedevice.diagnosis.hidden_causes import lost_parameter
from samedevice.diagnosis.lines import own_line, return_line
from samedevice.diagnosis.rank_causes import RANK_CAUSES
from samedevice.diagnosis.remedies import calls, casts, placement
from samedevice.diagnosis.remedies.destinations import Destinations
from samedevice.diagnosis.stray_causes import StrayCauses, state_cause
from samedevice.diagnosis.wording import brief
from samedevice.faults.records import Symptom
from samedevice.faults.triage import generator_of
from samedevice.findings.catalogue import Rule
from samedevice.findings.records import Help
from samedevice.watch.history import Kind
from samedevice.watch.stack import locations


def _misplaced(case: Case) -> Cause:
    cause = StrayCauses(case.scene, case.registry, case.fault.device).of(case.tensor)
    other = f"a tensor on {case.fault.device}"
    is_table = case.fault.call.name == "__getitem__" and case.tensor is case.fault.call.args[0]
    meeting = f"is indexed by {other}" if is_table else f"meets {other} in {case.function}"
    headline = f"{case.subject} is on {case.tensor.device}, but {meeting}"
    notes = ("if it is meant to stay on cpu, index it with `index.cpu()`",) if is_table else ()
    return replace(cause, headline=cause.headline or headline, notes=cause.notes + notes)


def _replica_source(case: Case) -> Cause:
    needs = f"`DataParallel` needs the model on {case.fault.device}"
    return replace(_misplaced(case), headline=f"{needs}, but it is on {case.tensor.device}")


def _host_needed(case: Case) -> Cause:
    # A library that knows nothing of torch, such as a plotting one, is not at fault.
    aware = (f for f in case.scene.frames if "torch" in f.f_globals)
    aware_paths = {frame.f_code.co_filename for frame in aware}
    lines = (line for line in case.scene.stack if not line.package or line.path in aware_paths)
    origin, is_numpy = next(lines, case.scene.site), case.fault.call.name == "numpy"
    needs = "NumPy reads only host memory" if is_numpy else f"{case.function} needs it on cpu"
    advice = "copy it with `.cpu()` first" if case.tensor.dim() else "take `.item()` first"
    placed = case.line()
    is_elsewhere = placed is not None and brief(placed) != brief(origin)
    return Cause(
        Rule.GPU_TENSOR_ON_HOST,
        origin,
        "",
        Help(advice),
        notes=(f"its data went to the GPU at {brief(placed)}",) if placed and is_elsewhere else (),
        headline=f"{case.subject} is on {case.tensor.device}, but {needs}",
        remedies=calls.host_copy(case, origin),
    )


def _generator(case: Case) -> Cause:
    call, wanted = case.fault.call, case.fault.device
    generator = generator_of(call)
    assert generator is not None
    made, text = getattr(generator, "made", None), f"a generator for {generator.device.type}"
    if not call.tensors and call.kwargs.get("device") is None and generator.device.type == "cpu":
        made = case.registry.default_device or made
        text = "the default device applies to new tensors, but not to new generators"
    origin = own_line(made, case.scene.site) if made else case.scene.site
    return Cause(
        Rule.WRONG_GENERATOR,
        origin,
        text,
        Help(f'pass a `torch.Generator("{wanted}")`, or draw elsewhere and move the result'),
        headline=f"{case.function} draws on {wanted} from a generator for {generator.device.type}",
        remedies=calls.generator_on(case, origin),
    )


def _gradient(case: Case) -> Cause:
    source, event = case.fault.call.args[2], case.event()
    name = getattr(source, "__qualname__", None)
    stack = locations(event.root.stack) if event else []
    inside = next((line for line in stack if line.function == name), None)
    origin = inside or return_line(source) or case.line()
    giver = f"`{name}` returns" if name else "`backward` is given"
    destinations = Destinations(case.scene, case.registry, case.fault.device)
    is_made_here = event is not None and event.root.kind is not Kind.MOVED and (inside or not name)
    made = (
        placement.made_in_place(origin, event.root, destinations) if event and is_made_here else ()
    )
    return Cause(
        Rule.GRADIENT_ON_WRONG_DEVICE,
        origin,
        f"this gradient is on {case.tensor.device}",
        Help("move it to the device of the tensor that it is the gradient of"),
        headline=f"{giver} a gradient on {case.tensor.device} for a tensor on {case.fault.device}",
        remedies=made + placement.returned_in_place(return_line(source), destinations),
    )


def _legacy(case: Case) -> Cause:
    return Cause(
        Rule.LEGACY_CONSTRUCTOR,
        case.scene.site,
        "",
        Help("use `torch.as_tensor(data, dtype=..., device=...)`"),
        headline=f"{case.function} is tied to one type of device, and is given another",
        remedies=calls.modern_constructor(case),
    )


def _no_kernel(case: Case) -> Cause:
    site, advice = case.scene.site, Help("run it on `.cpu()` copies")
    if case.tensor.dtype in (torch.float32, torch.float64):
        headline = f"this call of {case.function} runs on the CPU, but not on CUDA"
        return Cause(Rule.NO_CUDA_KERNEL, site, "", advice, headline=headline)
    dtype, typed = dtype_name(case.tensor.dtype), case.line(dtype=True)
    return Cause(
        Rule.NO_CUDA_KERNEL,
        site,
        "",
        Help("cast the operands to float32"),
        notes=(f"{dtype} came in at {brief(typed)}",) if typed else (),
        headline=f"{case.function} runs on {dtype} tensors on the CPU, but not on CUDA",
        remedies=casts.exact_product(case),
    )


def _dtype(case: Case) -> Cause:
    found, wanted = dtype_name(case.tensor.dtype), dtype_name(case.fault.dtype)
    origin, event = case.line(dtype=True), case.event(dtype=True)
    from_python = event is not None and event.operation in ("from_numpy", "tensor", "as_tensor")
    hint = "NumPy and collated Python floats default to float64"
    advice = f"cast it to {wanted} here"
    if case.tensor.dtype in (torch.float16, torch.bfloat16) and not case.fault.curable:
        advice += ", or keep numbers within `torch.finfo(x.dtype)`"
    if case.tensor.dtype is torch.uint8 and not case.fault.curable:
        advice += ", and scale it if the model expects values from 0 to 1"
    return Cause(
        Rule.DTYPE_MISMATCH,
        origin,
        f"{found} came in here",
        Help(advice),
        hint if from_python and found == "float64" else "",
        headline=f"{case.subject} is {found}, but {case.function} needs {wanted}",
        remedies=casts.cast(case),
    )


def _overflow(case: Case) -> Cause:
    name = dtype_name(case.fault.dtype)
    made = case.line(dtype=True) if case.culprit is not None else None
    return Cause(
        Rule.DTYPE_MISMATCH,
        case.scene.site,
        "",
        Help("take the number from the tensor's dtype, as in `torch.finfo(x.dtype).min`"),
        notes=(f"{name} came in at {brief(made)}",) if made else (),
        headline=f"{case.function} is given a number that {name} cannot hold",
        remedies=casts.fill_that_fits(case),
    )


def _autocast(case: Case) -> Cause:
    return Cause(
        Rule.UNSAFE_AUTOCAST,
        case.scene.site,
        "",
        Help("drop the sigmoid, and use `binary_cross_entropy_with_logits` or `BCEWithLogitsLoss`"),
        headline="CUDA's autocast forbids `binary_cross_entropy` and `BCELoss`",
        remedies=casts.with_logits(case),
    )


def _not_a_leaf(case: Case) -> Cause:
    return lost_parameter(case.tensor, "a tensor given to the optimizer")


def _no_parameters(case: Case) -> Cause:
    cause = StrayCauses(case.scene, case.registry, None).of(case.tensor)
    return replace(
        cause, headline="the optimizer gets no parameters, as the model has registered none"
    )


def _optimizer_state(case: Case) -> Cause:
    parameter = case.fault.call.args[1]
    return state_cause(parameter, case.event()) or _misplaced(case)


def _missing_gpu(case: Case) -> Cause:
    return Cause(
        Rule.MISSING_GPU,
        case.scene.site,
        "",
        Help("use a GPU that exists, or give the run more with `--virtual-gpus N`"),
        headline=f"the program names a GPU beyond the {torch.cuda.device_count()} that it has",
    )


def _saved_on_missing_gpu(case: Case) -> Cause:
    return Cause(
        Rule.MISSING_GPU,
        case.scene.site,
        "",
        Help('pass `map_location="cpu"`, or the device that you want'),
        headline=f"the file's tensors go to {case.fault.call.args[1]}, which this machine lacks",
        remedies=calls.loaded_onto_the_host(case.scene.site),
    )


CAUSES: dict[Symptom, Callable[[Case], Cause]] = {
    **RANK_CAUSES,
    Symptom.MISPLACED: _misplaced,
    Symptom.REPLICA_SOURCE: _replica_source,
    Symptom.DTYPE_IN_BACKWARD: _dtype,
    Symptom.HOST_NEEDED: _host_needed,
    Symptom.PINNED: loader_causes.pinned_sample,
    Symptom.GENERATOR: _generator,
    Symptom.GRADIENT: _gradient,
    Symptom.LEGACY: _legacy,
    Symptom.NO_KERNEL: _no_kernel,
    Symptom.DTYPE: _dtype,
    Symptom.OVERFLOW: _overflow,
    Symptom.AUTOCAST: _autocast,
    Symptom.NOT_A_LEAF: _not_a_leaf,
    Symptom.NO_PARAMETERS: _no_parameters,
    Symptom.OPTIMIZER_STATE: _optimizer_state,
    Symptom.SAMPLE_DEVICES: loader_causes.sample_devices,
    Symptom.SAMPLE_DTYPES: loader_causes.sample_dtypes,
    Symptom.SAMPLE_MISFIT: batch_causes.misfit,
    Symptom.SAMPLE_FORM: batch_causes.odd_form,
    Symptom.FORK: loader_causes.forked_worker,
    Symptom.MISSING_GPU: _missing_gpu,
    Symptom.SAVED_ON_MISSING_GPU: _saved_on_missing_gpu,
}
