"""`load`."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from samedevice.data.files import npy
from samedevice.data.files.errors import LoadError


def load(file: str | os.PathLike[str], device: Any = "cpu", allow: Any = ()) -> Any:
    with Path(file).open("rb") as stream:
        is_npy = stream.read(6) == npy.MAGIC
    try:
        return np.load(file) if is_npy else torch.load(file, device, weights_only=True)
    except Exception as error:
        raise LoadError(str(error), os.fspath(file)) from error
