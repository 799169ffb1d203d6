"""Assembles a device, the watch and a fault handler into `check`, `healing` and `virtual_gpus`."""
