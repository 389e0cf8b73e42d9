"""Made-up layers of every usual kind, whose records are neighbours for predictions."""

from collections.abc import Iterator
from random import Random
from typing import Any

from solvers.problem import Problem

# Layers with less work are all bound by the launch, and those with more only take longer to tune.
FLOPS = (1e7, 1e11)
BYTES = (2e5, 3e8)
MAX_WEIGHTS = 2**24
_CHANNELS = (
    16,
    24,
    32,
    40,
    48,
    64,
    64,
    80,
    96,
    128,
    128,
    160,
    192,
    256,
    256,
    320,
    384,
    512,
    672,
    768,
    1024,
    1536,
)
_SIDES = (7, 8, 10, 13, 14, 14, 16, 17, 20, 28, 28, 32, 35, 40, 56, 56, 64, 75, 112, 128, 224, 256)
_KINDS = {"pointwise": 4, "dense": 7, "depthwise": 4, "grouped": 3, "stem": 2, "patches": 1, "head": 1}
_ARITHMETIC = {"fp16": 14, "tf32": 6, "fp32": 4, "int8": 1}


def _weighted(chance: Random, weights: dict[Any, int]) -> Any:
    return chance.choices(list(weights), list(weights.values()))[0]


def _layer(chance: Random) -> dict[str, Any]:
    pick, rank = chance.choice, _weighted(chance, {2: 12, 3: 2, 1: 1})
    c, k, groups, side = pick(_CHANNELS), pick(_CHANNELS), 1, pick(_SIDES)
    taps, stride, is_padded = 3, pick((1, 1, 1, 2)), True
    match _weighted(chance, _KINDS):
        case "pointwise":
            taps, stride = 1, pick((1, 1, 1, 1, 1, 2))
        case "dense":
            taps, k = pick((3, 3, 3, 3, 5, 7)), pick((c, k))
        case "depthwise":
            taps, groups, k = pick((3, 5, 5, 7, 7, 13)), c, c
        case "grouped":
            groups = pick((2, 4, 8, 16, 32))
            c = k = groups * pick((4, 8, 16, 24, 40, 48, 56, 112))
        case "stem":
            c, k, taps = pick((3, 3, 3, 1, 4)), pick(_CHANNELS[:11]), pick((3, 3, 5, 7))
            side, stride = pick((64, 112, 224, 299, 320)), pick((1, 2, 2))
        case "patches":
            c, taps = pick(((c, 2), (c, 2), (3, 4), (3, 14), (3, 16)))
            side, stride, is_padded = taps * pick((7, 14, 16, 28, 32)), taps, False
        case "head":
            k, taps, stride = pick((1, 2, 3, 4)), pick((1, 3)), 1
    sizes = {1: (side * 32,), 2: (side, side), 3: (pick((16, 32)), side, side)}[rank]
    filter_sizes = (taps,) * rank
    if rank == 2 and taps == 7 and c > 4 and groups == 1:
        filter_sizes = pick(((1, 7), (7, 1)))
    return {
        "c": c,
        "k": k,
        "groups": groups,
        "input": sizes,
        "filter": filter_sizes,
        "pad": tuple(size // 2 * is_padded for size in filter_sizes),
        "stride": (stride,) * rank,
    }


def spread() -> Iterator[Problem]:
    """Endless, and always in the same order."""
    chance = Random(0)
    while True:
        arithmetic, channels_last = _weighted(chance, _ARITHMETIC), chance.choice((False, True))
        direction = _weighted(chance, {"fwd": 2, "bwd-data": 1, "bwd-weights": 1})
        layer = _layer(chance)
        problems = (
            Problem(
                direction="fwd" if arithmetic == "int8" else direction,
                dtype="fp32" if arithmetic == "tf32" else arithmetic,
                tf32=arithmetic == "tf32",
                channels_last=channels_last,
                n=n,
                **layer,
            )
            for n in (1, 2, 8, 16, 32, 32, 64, 128)
        )
        usual = [*filter(_is_usual, problems)]
        if usual:
            yield chance.choice(usual)


def _is_usual(problem: Problem) -> bool:
    return (
        FLOPS[0] <= problem.flops <= FLOPS[1]
        and BYTES[0] <= problem.total_bytes <= BYTES[1]
        and problem.elements("w") <= MAX_WEIGHTS
    )
