"""convtune: run each convolution with the fastest kernel that is known to be right."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from solvers.cuda.pool import wait
from solvers.problem import Problem
from tuner.functions import conv_backward_data, conv_backward_weights, conv_forward, conv_transpose
from tuner.runtime.find import find
from tuner.select.choice import NotTunedError, Solution
from tuner.settings import configure, options

if TYPE_CHECKING:
    from tuner.tuning.api import tune
    from tuner.tuning.search.study import study

__version__ = "0.2.0"

__all__ = [
    "NotTunedError",
    "Problem",
    "Solution",
    "configure",
    "conv_backward_data",
    "conv_backward_weights",
    "conv_forward",
    "conv_transpose",
    "find",
    "options",
    "study",
    "tune",
    "wait",
]


def __getattr__(name: str) -> Any:
    """`tune`, `study` and `torch` are loaded on first use, which keeps `import tuner` quick."""
    if name == "tune":
        return import_module("tuner.tuning.api").tune
    if name == "study":
        return import_module("tuner.tuning.search.study").study
    if name == "torch":
        return import_module("tuner.torch")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
