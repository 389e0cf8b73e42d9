"""The names of a convolution's operands and scalars."""

# Which of x, w and y each direction writes.
RESULTS = {"fwd": "y", "bwd-data": "x", "bwd-weights": "w"}
DIRECTIONS = tuple(RESULTS)
# A `Conv` has a flag of each of these names, which is also a suffix of its key.
OPTIONAL_OPERANDS = ("bias", "residual", "scale")
OPERANDS = ("x", "w", "y", *OPTIONAL_OPERANDS)
# What solvers.norm makes a scale and a bias from.
_NORM_TENSORS = ("norm_weight", "norm_bias", "mean", "variance")
# Plug-ins may count on this order, so new buffers go last.
BUFFERS = ("x", "w", "y", "bias", "residual", "workspace", "scale", *_NORM_TENSORS)
SCALARS = {"negative_slope": 0.01, "epsilon": 1e-5, "gain": 0.5}
