"""Fuses what follows a convolution into its kernel. docs/fusion.md explains how."""

from tuner.torch.fusion.entry import ATTRIBUTES, fuse, unfuse

__all__ = ["ATTRIBUTES", "fuse", "unfuse"]


def _fused_class() -> None:
    """Models that were saved by earlier releases name this: see classes.py."""
