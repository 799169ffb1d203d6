"""Every rule that a finding can carry."""

from enum import StrEnum


class Rule(StrEnum):
    """A cause of faults. The value is the name in reports."""

    CPU_TENSOR_IN_FORWARD = "cpu-tensor-in-forward"
    TENSOR_WITHOUT_DEVICE = "tensor-without-device"
    INPUT_NOT_MOVED = "input-not-moved"
    MODEL_NOT_MOVED = "model-not-moved"
    DISCARDED_MOVE = "discarded-move"
    MOVED_TO_CPU = "moved-to-cpu"
    COPIED_BEFORE_MOVE = "copied-before-move"
    UNREGISTERED_MODULE = "unregistered-module"
    UNREGISTERED_PARAMETER = "unregistered-parameter"
    UNREGISTERED_TENSOR = "unregistered-tensor"
    LAYER_BUILT_IN_FORWARD = "layer-built-in-forward"
    LAYER_ADDED_AFTER_MOVE = "layer-added-after-move"
    PARAMETER_LOST = "parameter-lost"
    MISSING_FROM_OPTIMIZER = "missing-from-optimizer"
    OPTIMIZER_STATE_LEFT_BEHIND = "optimizer-state-left-behind"
    WRONG_GPU = "wrong-gpu"
    MISSING_GPU = "missing-gpu"
    GPU_TENSOR_ON_HOST = "gpu-tensor-on-host"
    LEGACY_CONSTRUCTOR = "legacy-constructor"
    WRONG_GENERATOR = "wrong-generator"
    GRADIENT_ON_WRONG_DEVICE = "gradient-on-wrong-device"
    DTYPE_MISMATCH = "dtype-mismatch"
    NO_CUDA_KERNEL = "no-cuda-kernel"
    UNSAFE_AUTOCAST = "unsafe-autocast"
    MIXED_SAMPLE_DEVICES = "mixed-sample-devices"
    MIXED_SAMPLE_DTYPES = "mixed-sample-dtypes"
    PINNED_GPU_TENSOR = "pinned-gpu-tensor"
    CUDA_IN_FORKED_WORKER = "cuda-in-forked-worker"
    RAGGED_SAMPLES = "ragged-samples"
    UNCOLLATABLE_SAMPLE = "uncollatable-sample"
    STREAM_RACE = "stream-race"
    FREED_WHILE_IN_USE = "freed-while-in-use"
    READ_BEFORE_DOWNLOAD = "read-before-download"
    PINNED_BUFFER_REUSED = "pinned-buffer-reused"
    CPU_TENSOR_IN_COLLECTIVE = "cpu-tensor-in-collective"
    RANKS_SHARE_GPU = "ranks-share-gpu"


# One stray tensor can meet the GPU in ways that fit several of these. Its line is reported once.
STRAY_TENSOR_RULES = frozenset(
    {
        Rule.CPU_TENSOR_IN_FORWARD,
        Rule.TENSOR_WITHOUT_DEVICE,
        Rule.INPUT_NOT_MOVED,
        Rule.GRADIENT_ON_WRONG_DEVICE,
    }
)

# Healing one of these leaves a tensor that fails again. The same edit mends both.
ECHOES = {
    Rule.GPU_TENSOR_ON_HOST: STRAY_TENSOR_RULES,
    Rule.CUDA_IN_FORKED_WORKER: frozenset({Rule.PINNED_GPU_TENSOR, Rule.MIXED_SAMPLE_DEVICES}),
    Rule.MIXED_SAMPLE_DEVICES: frozenset({Rule.PINNED_GPU_TENSOR}),
    Rule.MOVED_TO_CPU: frozenset({Rule.OPTIMIZER_STATE_LEFT_BEHIND}),
    Rule.MIXED_SAMPLE_DTYPES: frozenset({Rule.DTYPE_MISMATCH}),
}
