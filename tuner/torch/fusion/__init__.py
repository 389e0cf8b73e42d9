"""Fuses convolutions and norms with what surrounds them. docs/fusion.md explains how."""

from tuner.torch.fusion.adoption import fuse_every_model, stop_fusing_every_model
from tuner.torch.fusion.entry import ATTRIBUTES, fuse, unfuse

__all__ = ["ATTRIBUTES", "fuse", "fuse_every_model", "stop_fusing_every_model", "unfuse"]


def _fused_class() -> None:
    """Models that were saved by earlier releases name this: see saved.py."""
