"""Stems, patch embeddings and strided channels-first layers, with no pass that packs x.

One line of a window is a run in x's memory: its width, with the channels if they come last. If every run
starts at the same place in a word, the main loop can copy whole words, and a window's words are the GEMM's
channels. Where a line's words reach past its run, the weights are zero.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from solvers.igemm.packing import Columns, Packer, is_exact_fp32, padded_channels
from solvers.igemm.stems import is_stem
from solvers.igemm.tensors import ACCESS_BYTES, Tensor, access
from solvers.ops.conv import Conv
from solvers.plan import Pointer, ceil_div, round_up

MIN_WORD_BYTES = 4  # that cp.async copies
MAX_OVERHANG = 15  # as in windows.cuh
MAX_X_BYTES, MAX_CHANNELS = 2**31 - 1, 2**28


class Window(NamedTuple):
    """Lengths are in elements."""

    word: int
    pixel: int  # from one pixel of x to the next along the width
    lines: int
    run: int  # the part of a line that the filter covers
    head: int  # what comes before that in its first word
    pitch: int  # of a line, in whole words

    @property
    def channels(self) -> int:
        return self.lines * self.pitch

    @property
    def has_gaps(self) -> bool:
        return self.pitch > self.run


@lru_cache(maxsize=16)
def window_of(problem: Conv) -> Window:
    """With the widest word that pads a line no more than the narrowest does."""
    pixel = problem.c if problem.channels_last else 1
    run, before = problem.filter[2] * pixel, problem.pad[2] * pixel
    aligned = max(1, problem.alignment_bytes // problem.element_bytes)
    word = math.gcd(access(problem), aligned, problem.input[2] * pixel, problem.stride[2] * pixel)
    least = min(word, MIN_WORD_BYTES // problem.element_bytes)
    head, pitch = -before % least, round_up(-before % least + run, least)
    return Window(
        math.gcd(word, before + head, pitch),
        pixel,
        problem.c // pixel * problem.taps // problem.filter[2],
        run,
        head,
        pitch,
    )


def window_refusal(problem: Conv) -> str | None:
    if problem.direction == "bwd-data" or problem.groups > 1:
        return "windows are gathered from the x of a layer with one group"
    if problem.filter[2] == 1 or problem.dilation[2] > 1:
        return "a window's line must be a run of several pixels"
    window = window_of(problem)
    if window.word * problem.element_bytes < MIN_WORD_BYTES:
        return f"x's address, its rows and the stride along them must be multiples of {MIN_WORD_BYTES} bytes"
    may_spread = is_stem(problem) and problem.filter[2] > problem.stride[2]
    if window.has_gaps and problem.direction == "fwd" and not may_spread:
        return "words that reach past a window would spread a NaN, as only a stem with overlap may"
    if max(*problem.pad[:2], ceil_div(problem.pad[2] * window.pixel, window.word)) > MAX_OVERHANG:
        return f"a window may stick out of x by {MAX_OVERHANG} lines or words, which is counted in four bits"
    if problem.size_bytes("x") > MAX_X_BYTES or window.channels > MAX_CHANNELS:
        return "offsets into x and into a window have 32 bits"
    return None


def gathered_x(problem: Conv, window: Window) -> Tensor:
    """The matrix that the main loop makes of x. It is nowhere in memory, and so has no strides."""
    layout = problem.n, window.channels, problem.output, 0, 0, (0, 0, 0), window.channels
    return Tensor(Pointer("x"), *layout, word_bytes=window.word * problem.element_bytes)


def window_weights(packer: Packer, window: Window) -> Tensor:
    """In either layout, a filter's lines already follow each other in w."""
    problem, channels = packer.problem, window.channels
    is_aligned = problem.alignment_bytes >= ACCESS_BYTES and channels % access(problem) == 0
    if is_aligned and not window.has_gaps and not is_exact_fp32(problem):
        return Tensor(
            Pointer("w"), 1, problem.k, (1, 1, channels), 0, channels, (0, 0, 1), problem.k, planar=True
        )
    columns = Columns(window.run, 1, window.pitch, window.lines, window.run, segment_head=window.head)
    rows = [(problem.k, window.lines * window.run)]
    job = packer.add(Pointer("w"), rows, columns, padded_channels(problem, channels), is_b=True)
    return job.as_weights(1, problem.k, taps_first=True)


def windows_param(problem: Conv, window: Window, padded_plane: int) -> dict[str, Any]:
    """The `Windows` of windows.cuh."""
    (word, pixel, *_), line_words = window, window.pitch // window.word
    image, channel, *strides = [stride * problem.element_bytes for stride in problem.strides("x")]
    reach = [*[(problem.filter[i] - 1) * problem.dilation[i] for i in (0, 1)], line_words - 1]
    sizes = *problem.input[:2], problem.input[2] * pixel // word
    return {
        "start": Pointer("x"),
        "im2col": {
            "plane": padded_plane,
            "width": problem.output[2],
            "height": problem.output[1],
            "rank": 3,
            "lower": (-problem.pad[0], -problem.pad[1], -problem.pad[2] * pixel // word),
            "stride": (*problem.stride[:2], min(problem.stride[2] * pixel // word, MAX_X_BYTES)),
        },
        "images": problem.n,
        "plane": math.prod(problem.output),
        "words": window.lines * line_words,
        "line_words": line_words,
        "height_taps": problem.filter[1],
        "depth_taps": problem.filter[0],
        "dilation": problem.dilation[:2],
        "reach": reach,
        "last_start": [size - 1 - span for size, span in zip(sizes, reach, strict=True)],
        "image_bytes": image,
        "channel_bytes": 0 if problem.channels_last else channel,  # even a word of padding must be aligned
        "stride_bytes": strides[:2],
    }
