"""The private side of `torch.distributed` and `multiprocessing`."""

import sys
from multiprocessing.process import BaseProcess
from typing import Any

import torch.distributed as dist

from samedevice.compat.patches import Seam

# None in a build without `torch.distributed`.
c10d: Any = sys.modules.get("torch.distributed.distributed_c10d") if dist.is_available() else None

RUN_PROCESS = Seam(BaseProcess, "_bootstrap")
SET_DEFAULT_GROUP = Seam(c10d, "_update_default_pg")
