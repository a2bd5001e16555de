"""Spares a Python the search for garbage among torch's modules, a quarter of the cost of importing and leaving."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
