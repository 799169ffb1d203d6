"""Holds the virtual GPU against PyTorch's own CUDA code, and against the CPU."""
