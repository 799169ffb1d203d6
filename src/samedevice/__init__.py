"""Find, explain and heal PyTorch device and dtype faults, with no GPU."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"
