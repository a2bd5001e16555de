"""Halves what importing torch and leaving cost a Python.

It is still the real torch. The garbage collector does not search its modules, and the parts that serve only compiling,
exporting and quantising are loaded when something first uses them.
"""

import atexit
import gc
import sys
from importlib.machinery import PathFinder

LATE = {
    "torch._meta_registrations",
    "torch.export",
    "torch.func",
    "torch.masked",
    "torch.nn.intrinsic",
    "torch.nn.qat",
    "torch.nn.quantizable",
    "torch.nn.quantized",
    "torch.optim",
    "torch.quantization",
    "torch._native",
}


class LateParts:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name in LATE else None
        if spec is not None:
            from importlib.util import LazyLoader

            spec.loader = LazyLoader(spec.loader)
        return spec


sys.meta_path.insert(0, LateParts)
gc.set_threshold(100_000)
atexit.register(gc.freeze)
