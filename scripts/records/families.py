"""Kinds of layer that the suites and networks lack. Most are in bf16, and in PyTorch's default layout."""

from collections.abc import Iterator
from typing import Any

from scripts.records.norms import fused_norms, plain_norms
from solvers.problem import Problem


def _layer(n: int, c: int, k: int, sizes: tuple[int, ...], taps: tuple[int, ...], **more: Any) -> Problem:
    """Padded to keep its size, unless `pad` says otherwise."""
    dilation = more.get("dilation", (1,) * len(taps))
    same = tuple((size - 1) * step // 2 for size, step in zip(taps, dilation, strict=True))
    return Problem(n=n, c=c, k=k, input=sizes, filter=taps, **{"dtype": "bf16", "pad": same, **more})


def audio() -> Iterator[Problem]:
    """A vocoder's upsampling and residual blocks on 512 frames, and two kinds of speech encoder."""
    length = 512
    for channels, stride in (256, 8), (128, 8), (64, 2), (32, 2):
        length *= stride
        upsampling = {"direction": "bwd-data", "stride": (stride,), "pad": (stride // 2,)}
        yield _layer(1, channels, 2 * channels, (length,), (2 * stride,), **upsampling)
        for taps, dilation in (3, 1), (7, 3), (11, 5):
            yield _layer(1, channels, channels, (length,), (taps,), dilation=(dilation,))
    yield _layer(1, 32, 1, (length,), (7,))
    yield _layer(8, 128, 1280, (3000,), (3,))
    yield _layer(8, 1280, 1280, (3000,), (3,), stride=(2,))
    yield _layer(8, 512, 512, (7999,), (3,), stride=(2,), pad=(0,))


def video() -> Iterator[Problem]:
    """A 3-D ResNet with whole and factorised filters, a tubelet embedding, and a causal decoder."""
    for channels, frames, side in (64, 16, 56), (128, 8, 28), (256, 4, 14):
        for taps in (3, 3, 3), (1, 3, 3), (3, 1, 1):
            yield _layer(8, channels, channels, (frames, side, side), taps)
    yield _layer(8, 3, 768, (16, 224, 224), (2, 16, 16), stride=(2, 16, 16), pad=(0, 0, 0))
    for channels, sizes in (384, (3, 62, 106)), (96, (6, 122, 210)):
        yield _layer(1, channels, channels, sizes, (3, 3, 3), pad=(0, 0, 0))


def decoders() -> Iterator[Problem]:
    """A latent diffusion model's, for an image of 512 x 512."""
    for c, k, side in (16, 512, 64), (512, 512, 64), (512, 512, 128), (512, 256, 256), (256, 256, 256):
        yield _layer(1, c, k, (side, side), (3, 3))
    yield _layer(1, 256, 128, (512, 512), (3, 3))
    yield _layer(1, 256, 128, (512, 512), (1, 1))


FAMILIES = {
    "audio": audio,
    "video": video,
    "decoders": decoders,
    "norms": plain_norms,
    "fused-norms": fused_norms,
}
