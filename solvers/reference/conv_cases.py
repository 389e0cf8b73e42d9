"""Random convolutions that lean on the edges where kernels go wrong."""

from dataclasses import replace
from random import Random
from typing import Any, NamedTuple

from solvers.buffers import DIRECTIONS
from solvers.dtypes import ELEMENT_BYTES, TYPES
from solvers.ops.conv import ACTIVATIONS, LATE_STEPS, Conv, output_size
from solvers.reference.base import SMALL_ELEMENTS

_FLOPS_PER_ELEMENT = 1024
# Whole vectors, on and around the edges of tiles.
_EVEN_CHANNELS = (8, 16, 24, 32, 40, 48, 64, 72, 96, 128, 136, 208, 272)
_ODD_CHANNELS = (1, 2, 3, 4, 5, 6, 7, 9, 12, 17, 20, 33, 63, 65, 66, 129)
_GROUP_WIDTHS = (2, 3, 4, 4, 6, 8, 8, 12, 16, 24, 32, 48, 64, 72)
_LENGTHS = (1, 2, 3, 4, 5, 7, 8, 9, 12, 14, 16, 17, 24, 28, 32, 33, 56, 65)


class _Window(NamedTuple):
    filter: int
    pad: int
    stride: int
    dilation: int


def _channels(chance: Random) -> dict[str, Any]:
    pick = chance.choice
    kinds = ("odd", "even", "even", "even", "mixed", "stem", "depthwise", "depthwise", "grouped", "grouped")
    match pick(kinds):
        case "odd":
            groups, c, k = 1, pick(_ODD_CHANNELS), pick(_ODD_CHANNELS)
        case "even":
            groups, c, k = 1, pick(_EVEN_CHANNELS), pick(_EVEN_CHANNELS)
        case "mixed":
            groups, (c, k) = 1, chance.sample((pick(_ODD_CHANNELS), pick(_EVEN_CHANNELS)), 2)
        case "stem":
            groups, c, k = 1, pick((3, 3, 1, 2, 4)), pick(_EVEN_CHANNELS)
        case "depthwise":
            groups, c, k = pick(pick((_EVEN_CHANNELS, _ODD_CHANNELS))), 1, pick((1, 1, 1, 1, 2, 3))
        case _:
            groups, c = pick((2, 3, 4, 5, 8, 16, 32)), pick(_GROUP_WIDTHS)
            k = pick((c, c, pick(_GROUP_WIDTHS), 1))
    return {"groups": groups, "c": groups * c, "k": groups * k}


def _windows(chance: Random, rank: int) -> list[_Window]:
    pick = chance.choice

    def anything() -> _Window:
        stride = pick((1, 2, 2, 3, 4, 5, 6))
        return _Window(chance.randint(1, 5), chance.randint(0, 4), stride, pick((1, 1, 2, 3, 4, stride)))

    kinds = ("1x1", "1x1", "nearly 1x1", "usual", "usual", "usual", "patches", "any", "any", "any", "extreme")
    match pick(kinds):
        case "1x1":
            return [_Window(1, 0, pick((1, 1, 1, 2)), 1)] * rank
        case "nearly 1x1":
            return [_Window(1, pick((0, 1, 1, 2)), pick((1, 1, 1, 2, 3)), 1) for _ in range(rank)]
        case "usual":
            taps, dilation = pick((3, 3, 3, 2, 5, 7) if rank < 3 else (3, 2)), pick((1, 1, 1, 1, 2))
            pad = pick((1, 1, 1, 0)) * dilation * (taps // 2)
            return [_Window(taps, pad, pick((1, 1, 2)), dilation)] * rank
        case "patches":
            taps = pick((2, 3, 4, 8) if rank < 3 else (2, 3))
            return [_Window(taps, 0, taps, 1)] * rank
        case "any":
            return [anything() for _ in range(rank)]
        case _:  # on either side of what a tensor map's corners, offsets and steps can hold, or a long filter
            far = pick((8, 9, 15, 16, 17, 31, 32, 33) if rank == 3 else (8, 9, 127, 128, 129, 256))
            long = _Window(pick((16, 17, 25, 41)), pick((0, 5, 20)), pick((1, 1, 3)), 1)
            extremes = _Window(2, 0, 1, far), _Window(3, far, 2, 1), _Window(2, 1, min(far, 17), 1), long
            return chance.sample([pick(extremes), *[_Window(pick((1, 2)), 0, 1, 1)] * (rank - 1)], rank)


def _geometry(chance: Random) -> dict[str, Any]:
    windows = _windows(chance, chance.choice((2, 2, 2, 2, 3, 3, 1)))
    one_output, uneven_padding = chance.randrange(16) == 15, chance.randrange(8) == 7
    inputs, outputs = [], []
    for taps, pad, stride, dilation in windows:
        least = max(1, dilation * (taps - 1) + 1 - 2 * pad)
        length = chance.choice(_LENGTHS) * (chance.choice((1, 8)) if len(windows) == 1 else 1)
        inputs.append(least + chance.randrange(stride) if one_output else length + (length < least) * least)
        extra = chance.choice((0, 1, -1)) if uneven_padding else 0
        outputs.append(max(1, output_size(inputs[-1], taps, pad, stride, dilation) + extra))
    fields = dict(zip(_Window._fields, zip(*windows, strict=True), strict=True))
    return {"input": tuple(inputs), "output": tuple(outputs), **fields}


def _kind(chance: Random) -> dict[str, Any]:
    pick = chance.choice
    dtype = pick(("fp32", "fp16", "fp16", "fp32", "fp16", "bf16", "bf16", "int8", "int8", "fp8"))
    is_quantised = TYPES[dtype].is_quantised
    direction = "fwd" if is_quantised else pick(DIRECTIONS)
    fused = direction != "bwd-weights" and pick((False, True))
    scale = fused and pick((False, True))
    out_dtype = pick((None, None, "fp32", "fp16", "bf16", dtype, dtype)) if is_quantised else None
    is_integer = dtype == "int8" and not (scale or out_dtype)
    offsets_bytes = [size for size in (1, 2, 4, 8) if size >= ELEMENT_BYTES[dtype]]
    return {
        "direction": direction,
        "dtype": dtype,
        "channels_last": pick((False, True)),
        "bias": fused and pick((False, True)),
        "residual": fused and pick((False, True)),
        "scale": scale,
        "activation": pick((None, None, *ACTIVATIONS[: 2 if is_integer else None])) if fused else None,
        "out_dtype": out_dtype,
        "tf32": pick((False, False, True)),
        "deterministic": pick((False, False, False, True)),
        "alignment_bytes": pick((offsets_bytes[0], *offsets_bytes)) if chance.randrange(5) == 4 else 16,
    }


def scaled_down(problem: Conv, max_elements: int = SMALL_ELEMENTS) -> Conv:
    """Halve the largest size until the problem is small. Windows and small remainders stay as they are."""
    while max(*map(problem.elements, "xwy"), problem.flops / _FLOPS_PER_ELEMENT) > max_elements:
        options: list[tuple[float, dict[str, Any]]] = [(4 * (problem.n - 1), {"n": (problem.n + 1) // 2})]
        for name in ("c", "k"):
            width = getattr(problem, name) // problem.groups
            if width >= 32:
                options.append((width / 16, {name: (width - width // 32 * 16) * problem.groups}))
        for axis, (size, output) in enumerate(zip(problem.input, problem.output, strict=True)):
            cut = min(output // 2, (size - 1) // problem.stride[axis])
            inputs, outputs = list(problem.input), list(problem.output)
            inputs[axis], outputs[axis] = size - cut * problem.stride[axis], output - cut
            options.append((cut, {"input": tuple(inputs), "output": tuple(outputs)}))
        gain, fields = max(options, key=lambda option: option[0])
        if not gain:
            break
        problem = replace(problem, **fields)
    return problem


def random_problem(chance: Random, max_elements: int = SMALL_ELEMENTS) -> Conv:
    """Room beyond `SMALL_ELEMENTS` goes to the batch."""
    images = chance.choice((1, 2, 3, 5, 8))
    fields = _kind(chance) | _channels(chance) | _geometry(chance)
    fields |= dict.fromkeys(LATE_STEPS, images > 3)  # an epilogue keeps the one that it has a place for
    return scaled_down(Conv(n=images * max(1, max_elements // SMALL_ELEMENTS), **fields), max_elements)
