"""The float64 convolution that results are held to. It shares no arithmetic with any solver."""

from solvers.reference.arrays import NUMPY_DTYPES, convolve, dense_array, random_operands
from solvers.reference.tolerance import Comparison, Tolerance, compare

__all__ = ["NUMPY_DTYPES", "Comparison", "Tolerance", "compare", "convolve", "dense_array", "random_operands"]
