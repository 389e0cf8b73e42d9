"""Every solver, and the filters that choose among them."""

from functools import cache, partial

from solvers.cpu.im2col import Im2colGemm
from solvers.depthwise.planes import DepthwisePlanes
from solvers.depthwise.solver import Depthwise
from solvers.device import Device
from solvers.direct.solver import Direct
from solvers.fir.solver import Fir
from solvers.gemm_rewrite.solver import GemmRewrite
from solvers.igemm.lines import LinesGradient
from solvers.igemm.solver import implicit_gemm_solvers
from solvers.norms.bias import BiasGradient
from solvers.norms.cpu import NumpyNorm
from solvers.norms.pixels import PixelNorm
from solvers.norms.solver import OnChipNorm, SplitNorm
from solvers.plugins import with_plugins
from solvers.problem import Problem
from solvers.solver import Solver, offer
from solvers.winograd.solver import HopperWinograd, Winograd

ALIASES = {"convhipimplicitgemmbwddatav4r1xdlops": "igemm-v4r1-bwd-data"}


@cache
def all_solvers() -> dict[str, Solver]:
    """Every solver by name."""
    built_in: list[Solver] = [
        Direct(),
        Depthwise(),
        DepthwisePlanes(),
        Fir(),
        GemmRewrite(),
        Im2colGemm(),
        *implicit_gemm_solvers(),
        LinesGradient(),
        HopperWinograd(),
        Winograd(),
        NumpyNorm(),
        OnChipNorm(),
        SplitNorm(),
        PixelNorm(),
        BiasGradient(),
    ]
    for solver in built_in:  # so that no caller can ask a solver about another operation's problem
        vars(solver)["is_applicable"] = partial(offer, solver)
    return with_plugins(built_in)


def select(only_solver: str | None = None) -> list[Solver]:
    """The solvers that a filter matches. It lists families, or `=name` for just one, split by `,` or `;`."""
    solvers = all_solvers()
    if not only_solver:
        return list(solvers.values())
    chosen = []
    for word in only_solver.replace(";", ",").split(","):
        family = ALIASES.get(word.strip().lower(), word.strip().lower())
        matches = [name for name in solvers if f"{name}-".startswith(f"{family}-") or family == f"={name}"]
        if not matches:
            raise ValueError(f"no solver is called {word.strip()!r}: choose from {', '.join(solvers)}")
        chosen += matches
    return [solvers[name] for name in dict.fromkeys(chosen)]


def applicable(problem: Problem, device: Device, only_solver: str | None = None) -> list[Solver]:
    return [solver for solver in select(only_solver) if solver.is_applicable(problem, device)]
