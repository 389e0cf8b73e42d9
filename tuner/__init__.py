"""convtune: run each convolution with the fastest kernel that is known to be right."""

from solvers.problem import Problem
from tuner.settings import configure, options

__all__ = ["Problem", "configure", "options"]
