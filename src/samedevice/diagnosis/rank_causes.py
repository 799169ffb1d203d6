"""The causes of faults between the ranks of a distributed run."""

from collections.abc import Callable
from dataclasses import replace

from samedevice.compat.distributed import running_collective
from samedevice.diagnosis.case import Case
from samedevice.diagnosis.cause import Cause
from samedevice.diagnosis.lines import own_line
from samedevice.diagnosis.stray_causes import StrayCauses
from samedevice.faults.records import Symptom
from samedevice.findings.catalogue import STRAY_TENSOR_RULES, Rule
from samedevice.findings.records import Help
from samedevice.watch.stack import live_frames

_SET_DEVICE = "call `torch.cuda.set_device(local_rank)` before anything goes to a GPU"


def _stray(case: Case) -> Cause:
    return StrayCauses(case.scene, case.registry, case.fault.device).of(case.tensor)


def _collective(case: Case) -> Cause:
    cause, name = _stray(case), running_collective(live_frames()) or case.fault.call.name
    is_plain = cause.rule in STRAY_TENSOR_RULES or cause.rule is Rule.MOVED_TO_CPU
    return replace(
        cause,
        rule=Rule.CPU_TENSOR_IN_COLLECTIVE if is_plain else cause.rule,
        help=replace(cause.help, text="put it on this rank's GPU") if is_plain else cause.help,
        headline=f"{case.subject} is on cpu, but `{name}` over NCCL takes only GPU tensors",
        notes=(*cause.notes, 'to send CPU tensors too, use the backend "cpu:gloo,cuda:nccl"'),
    )


def _ddp_model(case: Case) -> Cause:
    needs = "`DistributedDataParallel` needs the whole model on this rank's GPU"
    return replace(_stray(case), headline=f"{needs}, but finds weights on cpu")


def _shared_gpu(case: Case) -> Cause:
    event = None if case.culprit is None else case.event()
    placed = event.root if event else None
    is_bare = placed is not None and not placed.explicit
    return Cause(
        Rule.RANKS_SHARE_GPU,
        (own_line(placed) if placed else None) or case.scene.site,
        f"each of them uses {case.fault.device} here",
        Help(_SET_DEVICE if is_bare else 'give each rank its own GPU: `f"cuda:{local_rank}"`'),
        "with no index, this means the current GPU" if is_bare else "",
        notes=("NCCL refuses this, or hangs if a rank has used its own GPU before",),
        headline=f"several ranks communicate from {case.fault.device}, but each needs its own GPU",
    )


RANK_CAUSES: dict[Symptom, Callable[[Case], Cause]] = {
    Symptom.COLLECTIVE: _collective,
    Symptom.DDP_MODEL: _ddp_model,
    Symptom.SHARED_GPU: _shared_gpu,
}
