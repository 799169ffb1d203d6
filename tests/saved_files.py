"""Files as users save them, some as if from a GPU, and a strict comparison of what they held."""

import bz2
import gzip
import io
import lzma
import pickle
from unittest import mock

import numpy as np
import safetensors.torch
import torch


def written(write, *args, **kwargs):
    stream = io.BytesIO()
    write(stream, *args, **kwargs)
    return stream.getvalue()


def torch_saved(value, **options):
    return written(lambda stream: torch.save(value, stream, **options))


def legacy_saved(value, **options):
    return torch_saved(value, _use_new_zipfile_serialization=False, **options)


def from_gpu(save, value, device="cuda:1"):
    with mock.patch("torch.serialization.location_tag", lambda storage: device):
        return save(value)


SAVERS = {
    "zip": torch_saved,
    "legacy": legacy_saved,
    "zip, protocol 5": lambda value: torch_saved(value, pickle_protocol=5),
    "legacy, protocol 4": lambda value: legacy_saved(value, pickle_protocol=4),
    **{f"pickle {n}": lambda value, n=n: pickle.dumps(value, n) for n in range(6)},
    "gzip": lambda value: gzip.compress(pickle.dumps(value), mtime=0),
    "bz2": lambda value: bz2.compress(torch_saved(value)),
    "xz": lambda value: lzma.compress(legacy_saved(value), preset=0),
}


def one_of_each_format():
    tensors = {"x": torch.arange(6.0).view(2, 3), "y": torch.tensor([1, 2])}
    array = np.arange(6, dtype="i2").reshape(2, 3)
    objects = np.array([{"a": array}, None])
    value = {**tensors, "array": array, "objects": objects, "ids": list(range(40)), "name": "é"}
    return {
        **{name: save(value) for name, save in SAVERS.items()},
        "npy": written(np.save, array),
        "npy of objects": written(np.save, objects),
        "npz": written(np.savez, a=array, b=objects),
        "compressed npz": written(np.savez_compressed, a=array, b=objects),
        "safetensors": safetensors.torch.save(tensors),
    }


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.layout) == (expected.dtype, expected.layout)
        assert (found.device, found.requires_grad) == (expected.device, expected.requires_grad)
        if expected.is_nested:
            assert_same(found.unbind(), expected.unbind())
        elif expected.is_quantized:
            assert_same(found.dequantize(), expected.dequantize())
        elif not expected.is_meta:
            assert found.to_dense().tolist() == expected.to_dense().tolist()
            assert found.shape == expected.shape
        assert_same(vars(found), vars(expected))
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert_same(found.tolist(), expected.tolist())
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == expected
