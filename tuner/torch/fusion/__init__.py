"""Fuses what follows a convolution into its kernel. docs/fusion.md explains how."""

from tuner.torch.fusion.entry import ATTRIBUTES, fuse, is_fused, unfuse

__all__ = ["ATTRIBUTES", "fuse", "is_fused", "unfuse"]


def _fused_class() -> None:
    """Models that were saved by earlier releases name this: see classes.py."""
