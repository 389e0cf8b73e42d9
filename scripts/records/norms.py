"""The norms of common networks, as PyTorch's operators and the fused forms state them."""

import itertools
from collections.abc import Iterator
from typing import Any

from solvers.ops.norm import DIRECTIONS, Norm

Layers = tuple[tuple[int, int], ...]

_FIRST, _LAST, _BOTH = (False,), (True,), (False, True)  # the values of `channels_last`
# Channels and the side of a plane. A ResNet adds its shortcut after the widest norm of each stage.
_RESNET = ((64, 112), (64, 56), (128, 56), (128, 28), (256, 28), (256, 14), (512, 14), (512, 7))
_RESNET_SHORTCUTS = ((256, 56), (512, 28), (1024, 14), (2048, 7))
_MOBILENET = ((96, 112), (24, 56), (192, 28), (576, 14), (160, 7))
_IMAGE_DECODER = ((512, 64), (512, 128), (256, 256), (128, 512))
_DIFFUSION_UNET = ((320, 64), (640, 32), (1920, 32), (1280, 16), (2560, 8))
# Channels and the side of a volume.
_MEDICAL_UNET = ((32, 96), (64, 48), (128, 24), (256, 12), (320, 6))
_VIDEO_DECODER = ((384, 60 * 104), (192, 4 * 120 * 208), (96, 4 * 240 * 416))  # channels and pixels


def _forms(
    layouts: tuple[bool, ...], directions: tuple[str, ...] = DIRECTIONS, **fields: Any
) -> Iterator[Norm]:
    """One layer with a weight and a bias. Each direction drops the fields that it has no use for."""
    affine = {"weight": True, "bias": True, "parameter_gradients": True}
    for channels_last, direction in itertools.product(layouts, directions):
        yield Norm(direction=direction, channels_last=channels_last, **affine | fields)


def _batch(n: int, layers: Layers, dtype: str, layouts: tuple[bool, ...], **more: Any) -> Iterator[Norm]:
    for c, side in layers:
        yield from _forms(layouts, dtype=dtype, n=n, c=c, pixels=side**2, running=True, **more)


def _group(n: int, layers: Layers, dtype: str, layouts: tuple[bool, ...], **more: Any) -> Iterator[Norm]:
    """PyTorch keeps a group norm's statistics in x's type, and a fused form keeps them in fp32."""
    types = {"dtype": dtype, "parameter_dtype": dtype, "statistics_dtype": "fp32" if more else dtype}
    for c, side in layers:
        yield from _forms(layouts, kind="group", groups=32, n=n, c=c, pixels=side**2, **types, **more)


def plain_norms() -> Iterator[Norm]:
    yield from _batch(64, _RESNET + _RESNET_SHORTCUTS, "bf16", _BOTH)
    yield from _group(1, _IMAGE_DECODER, "bf16", _BOTH)
    yield from _group(8, _DIFFUSION_UNET, "bf16", _FIRST)
    for c, side in _MEDICAL_UNET:  # PyTorch makes an instance norm a batch norm of one image
        yield from _forms(_FIRST, dtype="bf16", n=1, c=2 * c, pixels=side**3)
    yield from _batch(64, _MOBILENET, "fp16", _BOTH)
    yield from _batch(64, _RESNET[::2] + _RESNET_SHORTCUTS, "fp32", _FIRST)
    yield from _batch(64, _RESNET_SHORTCUTS, "fp32", _LAST)
    yield from _group(4, _IMAGE_DECODER[:3] + _DIFFUSION_UNET, "fp32", _FIRST)  # as under autocast
    yield from _batch(256, _RESNET[::2] + _RESNET_SHORTCUTS, "bf16", _LAST)
    yield from _batch(8, _RESNET_SHORTCUTS, "fp16", _BOTH)
    for n in (1, 64):
        yield from _batch(n, _RESNET_SHORTCUTS, "bf16", _BOTH, directions=("fwd",), training=False)


def fused_norms() -> Iterator[Norm]:
    yield from _batch(64, _RESNET, "bf16", _BOTH, activation="relu")
    yield from _batch(64, _RESNET_SHORTCUTS, "bf16", _BOTH, activation="relu", residual=True)
    yield from _group(1, _IMAGE_DECODER, "bf16", _BOTH, activation="silu")
    yield from _group(8, _DIFFUSION_UNET, "bf16", _BOTH, activation="silu")
    for c, side in _MEDICAL_UNET:
        instance = {"kind": "group", "groups": c, "activation": "leaky_relu"}
        yield from _forms(_BOTH, dtype="bf16", n=2, c=c, pixels=side**3, **instance)
    for c, pixels in _VIDEO_DECODER:
        for channels_last in _BOTH:
            kind = {"kind": "pixel", "dtype": "bf16", "parameter_dtype": "bf16", "activation": "silu"}
            yield Norm(channels_last=channels_last, n=1, c=c, pixels=pixels, weight=True, **kind)
    yield from _batch(256, _RESNET[::2], "bf16", _LAST, activation="relu")
    yield from _batch(256, _RESNET_SHORTCUTS, "bf16", _LAST, activation="relu", residual=True)
