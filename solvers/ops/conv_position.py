"""How far apart two convolutions are. Each coordinate's factor is how much it counts beside the channels.

Positions are read from the key's text, as building a `Conv` for every stored key would stall the first call.
Many keys share their channels or their window, so those parts are cached.
"""

import math
import re
from functools import lru_cache

from solvers.problem import CLOSE_DISTANCE

_NEVER_CLOSE = CLOSE_DISTANCE + 0.1  # a difference that is enough by itself
_PARTS = re.compile(r"-n(\d+)-(c\d+-k\d+-g\d+)-i([\dx]+)-(f.*)", re.ASCII)
_WINDOW = re.compile(r"f([\dx]+)-p([\dx]+)-s([\dx]+)-d([\dx]+)(.*)", re.ASCII)


def neighbour_prefixes(direction: str, dtype: str) -> dict[tuple[str, ...], float]:
    """Few 8-bit problems are ever tuned, and a 16-bit one's tile is a better start than none."""
    own, halves = (f"{direction}-{dtype}-",), (f"{direction}-fp16-", f"{direction}-bf16-")
    if dtype in ("int8", "fp8"):
        return {own: 0, halves: _NEVER_CLOSE}
    return {own if dtype == "fp32" else halves: 0}


def _numbers(text: str) -> list[int]:
    return [*map(int, text.split("x"))]


@lru_cache(maxsize=1024)
def _channel_coordinates(text: str) -> tuple[float, ...]:
    c, k, groups = (int(part[1:]) for part in text.split("-"))
    return (
        math.log2(c / groups),
        math.log2(k / groups),
        0.5 * math.log2(groups),
        0.5 * math.log2(math.gcd(c // groups, k // groups, 8)),
        3.0 * (groups > 1),
        3.0 * (groups == c > 1),
    )


@lru_cache(maxsize=1024)
def _window_coordinates(text: str) -> tuple[int, int, tuple[float, ...]]:
    """Input pixels for each output pixel, the taps, and the coordinates of all that follows a key's input."""
    *per_axis, suffixes = _WINDOW.findall(text)[0]
    taps, pad, stride, dilation = map(_numbers, per_axis)
    coordinates = (
        0.8 * math.log2(math.prod(taps)),
        0.8 * math.log2(math.prod(stride)),
        0.2 * math.log2(math.prod(dilation)),
        2.0 * (math.prod(taps) == 1 and not any(pad)),
        3.0 * ("tf32" in suffixes),
        0.4 * ("residual" in suffixes),
        0.2 * ("bias" in suffixes),
        1.0 * ("align" in suffixes),
        1.0 * ("outint8" in suffixes or "outfp8" in suffixes),
    )
    return math.prod(stride), math.prod(taps), coordinates


def position(key: str) -> tuple[float, ...]:
    n, channels, image, window = _PARTS.findall(key)[0]
    sizes, (step, taps, window_coordinates) = _numbers(image), _window_coordinates(window)
    pixels = math.prod(sizes) / step
    is_channels_last = "WC-n" in key
    # TMA and cuBLASLt's fast kernels read a 1x1 layer's planes in place, if each is a multiple of 16 bytes.
    has_ragged_planes = taps == step == 1 and math.prod(sizes) % (4 if "-fp32-" in key else 8) > 0
    return (
        0.8 * math.log2(int(n) * pixels),
        0.3 * math.log2(pixels),
        0.3 * math.log2(math.gcd(sizes[-1], 8)),
        _NEVER_CLOSE * (has_ragged_planes and not is_channels_last),
        5.0 * is_channels_last,
        *_channel_coordinates(channels),
        *window_coordinates,
    )
