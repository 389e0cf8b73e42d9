"""What can run: problems, devices, solvers and their kernels. These names are what a plug-in may use."""

from solvers.device import Device
from solvers.ops.conv import Conv
from solvers.ops.norm import Norm
from solvers.plan import (
    HostCall,
    Kernel,
    Launch,
    Plan,
    Pointer,
    TensorMap,
    element_constants,
    epilogue_constants,
    epilogue_params,
)
from solvers.problem import Problem
from solvers.solver import APPLICABLE, Applicability, Config, Solver, refuse

__all__ = [
    "APPLICABLE",
    "Applicability",
    "Config",
    "Conv",
    "Device",
    "HostCall",
    "Kernel",
    "Launch",
    "Norm",
    "Plan",
    "Pointer",
    "Problem",
    "Solver",
    "TensorMap",
    "element_constants",
    "epilogue_constants",
    "epilogue_params",
    "refuse",
]
