"""The float64 results that solvers are held to. Importing an operation's `Reference` here registers it."""

from solvers.reference.base import (
    NUMPY_DTYPES,
    Reference,
    compare,
    dense_array,
    random_operands,
    reference_of,
)
from solvers.reference.conv import convolve
from solvers.reference.norm import NormReference
from solvers.reference.tolerance import Comparison, Tolerance
