"""Fuses what follows a convolution into its kernel."""

from torch import nn


def fuse(model: nn.Module) -> None:
    pass


def unfuse(model: nn.Module) -> None:
    pass


def is_fused(model: nn.Module) -> bool:
    return False


def _fused_class() -> None:
    """Models that were saved by earlier releases name this: see classes.py."""
