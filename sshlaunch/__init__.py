"""Run PyTorch jobs across machines over SSH."""

__version__ = "0.1.0"
