"""Why the virtual GPU differs, for each entry in which it does."""

RULE_DIFFERENCES: dict[str, str] = {}
VALUE_DIFFERENCES = {
    "sparse.mm.reduce": "A true finding, as CUDA has no such kernel",
    "tensor_split": "A true finding, as the sweep moves the split points, which CUDA refuses",
}
