"""The driver's limits on tensor maps, and the form in which copies.cpp reads one."""

import numpy as np

from solvers.plan import TensorMap


def broken_rules(tensor_map: TensorMap, address: int) -> list[str]:
    """Why cuTensorMapEncodeTiled or cuTensorMapEncodeIm2col would refuse this map."""
    sizes, strides, box = tensor_map.sizes, tensor_map.strides_bytes, tensor_map.box
    rules = {
        "elements have 1, 2 or 4 bytes": tensor_map.element_bytes in (1, 2, 4),
        "the address is a multiple of 16": address % 16 == 0,
        "there are 3 to 5 axes, and a stride for all but one": 3 <= len(sizes) == len(strides) + 1 <= 5,
        "sizes are from 1 to 2^32": all(1 <= size <= 2**32 for size in sizes),
        "strides are multiples of 16 below 2^40": all(s % 16 == 0 and 0 <= s < 2**40 for s in strides),
        "a row has 32, 64 or 128 bytes": tensor_map.swizzle_bytes in (32, 64, 128),
    }
    if tensor_map.lower_corner:
        lower, upper, steps = tensor_map.lower_corner, tensor_map.upper_corner, tensor_map.pixel_steps
        limit, lengths = 2 ** (16 // len(lower) - 1), {len(lower), len(upper), len(steps)}
        spans = [size + end - start for size, start, end in zip(sizes[1:], lower, upper, strict=False)]
        rules |= {
            "each spatial axis has two corners and a step": lengths == {len(sizes) - 2},
            f"corners are from {-limit} to {limit - 1}": all(-limit <= at < limit for at in (*lower, *upper)),
            "the corners enclose a pixel": min(spans) > 0,
            "steps are from 1 to 8": all(1 <= step <= 8 for step in steps),
            "the box is channels by 1 to 1024 pixels": len(box) == 2 and 1 <= box[1] <= 1024,
        }
    else:
        is_in_range = len(box) == len(sizes) and 1 <= min(box) <= max(box) <= 256
        rules["the box is 1 to 256 along each axis"] = is_in_range
    return [rule for rule, kept in rules.items() if not kept]


def encode(tensor_map: TensorMap, address: int) -> np.ndarray:
    """`struct Map`."""
    from_second_axis = (tensor_map.lower_corner, tensor_map.upper_corner, tensor_map.pixel_steps)
    per_axis = [tensor_map.sizes, (0, *tensor_map.strides_bytes), tensor_map.box]
    per_axis += [(0, *values) for values in from_second_axis]
    head = [address, len(tensor_map.sizes), bool(tensor_map.lower_corner), tensor_map.element_bytes]
    head.append(tensor_map.rounds_to_tf32)
    return np.array(head + [value for values in per_axis for value in (*values, 0, 0, 0, 0)[:5]], np.int64)
