"""The virtual GPU: CPU tensors that answer, and refuse, as CUDA tensors do."""
