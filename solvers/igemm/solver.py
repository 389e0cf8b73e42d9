"""The implicit-GEMM solvers: three directions, each with a portable and a Hopper main loop."""

from collections.abc import Iterator
from functools import lru_cache
from typing import ClassVar

from solvers.device import Device
from solvers.igemm.cost import cost_us
from solvers.igemm.gemm import Gemm, lower_plainly, shared_taps
from solvers.igemm.launches import matrix_walks, plan_of
from solvers.igemm.passes import MOST_PHASES
from solvers.igemm.space import Parameters, base_configs, gemm_of, likely_configs, variants
from solvers.igemm.tiling import MOST_FP32_TERMS, MOST_INDICES, Tiling
from solvers.igemm.walks import Walk
from solvers.plan import Plan
from solvers.problem import Problem
from solvers.solver import Applicability, Config, Solver, refuse

FAMILIES = {"fwd": "igemm-fwd", "bwd-data": "igemm-v4r1-bwd-data", "bwd-weights": "igemm-bwd-weights"}
MOST_TMA_STEP = 8
TMA_OFFSET_BITS = {1: 16, 2: 8, 3: 5}  # of corners and offsets, by the number of spatial axes
_PARAMETERS = {
    "tile_m": (64, 128, 256),
    "warpgroups": (1, 2),
    "swapped": (0, 1),
    "depth_bytes": (32, 64, 128),
    "shares_taps": (0, 1),
    "split_fill_percent": (0, 25, 50, 100, 200, 300),
    "interleave": (0, 1),
}


@lru_cache(maxsize=16)
def _tma_refusal(gemm: Gemm) -> str | None:
    """Why an im2col tensor map cannot describe one of the windows."""
    bits = TMA_OFFSET_BITS[gemm.window_rank]
    walks: list[Walk] = [*gemm.walks] * gemm.image_is_windowed + [
        *matrix_walks(gemm)
    ] * gemm.matrix_is_windowed
    for walk, positions in zip(walks, gemm.grid * 2, strict=False):
        if walk.step > MOST_TMA_STEP:
            return f"TMA takes strides up to {MOST_TMA_STEP}, not {walk.step}"
        corners = walk.lower, walk.upper(positions)
        if walk.reach >= 2**bits or not all(-(2**bits) <= 2 * corner < 2**bits for corner in corners):
            return f"the padding or the filter's span is beyond TMA's {bits} bits for {gemm.window_rank} axes"
    return None


@lru_cache(maxsize=64)
def _tiling(problem: Problem, device: Device, config_items: tuple[tuple[str, int], ...]) -> Tiling:
    """A first call checks, costs and plans the same config."""
    config = dict(config_items)
    return Tiling(gemm_of(problem, config), device, config)


class ImplicitGemm(Solver):
    """mma.sync and cp.async, for every GPU from sm_80 on."""

    suffix = ""
    parameters: ClassVar[Parameters] = {**_PARAMETERS, "tile_n": (16, 32, 64, 96, 128), "stages": (3, 4)}

    def __init__(self, direction: str) -> None:
        self.direction = direction
        self.name = FAMILIES[direction] + self.suffix

    def _device_refusal(self, device: Device) -> str | None:
        return None if device.compute_capability >= 80 else "needs the tensor cores of sm_80 or later"

    def _gemm_refusal(self, gemm: Gemm) -> str | None:
        return None

    def is_applicable(self, problem: Problem, device: Device) -> Applicability:
        if problem.direction != self.direction:
            return refuse(f"computes {self.direction}, not {problem.direction}")
        if reason := self._device_refusal(device):
            return refuse(reason)
        if self.direction == "bwd-data" and sum(map(min, problem.stride, problem.input)) > MOST_PHASES:
            return refuse(f"the strides add up to more than {MOST_PHASES} phases")
        gemm = lower_plainly(problem, self.parameters["depth_bytes"][-1])
        lengths = [problem.n * gemm.plane, *(count for job in gemm.packs for count in (job.rows, job.pitch))]
        if max(lengths) > MOST_INDICES // 2:
            return refuse("indexes pixels in 32 bits, and there are about 2^30 or more")
        if max(problem.c, problem.k, gemm.taps * (gemm.image_channels + 256)) > 2**29:
            return refuse("indexes channels and taps in 32 bits, and there are more than 2^29")
        may_split = gemm.reduces_pixels or gemm.most_taps * (gemm.image_channels + 256) > 8 * MOST_FP32_TERMS
        if (
            may_split
            and problem.elements(problem.result) > MOST_INDICES
            and not self.configs(problem, device)
        ):
            return refuse("a sum this long is split, which needs a result of under 2^31 elements")
        return Applicability(self._gemm_refusal(gemm))

    def tiling(self, problem: Problem, device: Device, config: Config) -> Tiling:
        return _tiling(problem, device, tuple(config.items()))

    def is_valid(self, problem: Problem, device: Device, config: Config) -> bool:
        if config["shares_taps"] and shared_taps(problem) == 1:
            return False
        tiling = self.tiling(problem, device, config)
        return tiling.fits and self._can_load(tiling.gemm)

    def _can_load(self, gemm: Gemm) -> bool:
        return not self._gemm_refusal(gemm)

    def _tilings(self, problem: Problem, device: Device) -> Iterator[tuple[Config, Tiling]]:
        for config, base in base_configs(problem, device, self.parameters, self._can_load):
            yield from variants(config, base, self.parameters)

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        return [config for config, _ in self._tilings(problem, device)]

    def candidates(self, problem: Problem, device: Device) -> list[Config]:
        return [
            config for config, _ in sorted(self._tilings(problem, device), key=lambda pair: cost_us(pair[1]))
        ]

    def default_config(self, problem: Problem, device: Device) -> Config:
        """A call may be waiting, so this only ranks the likeliest configs."""
        likely = list(likely_configs(problem, device, self.parameters, self._can_load))
        return min(likely or self._tilings(problem, device), key=lambda pair: cost_us(pair[1]))[0]

    def cost_us(self, problem: Problem, device: Device, config: Config) -> float:
        return cost_us(self.tiling(problem, device, config))

    def plan(self, problem: Problem, device: Device, config: Config) -> Plan:
        return plan_of(self.tiling(problem, device, config))


class HopperImplicitGemm(ImplicitGemm):
    """wgmma and TMA."""

    suffix = "-wgmma"
    parameters: ClassVar[Parameters] = {
        **_PARAMETERS,
        "tile_n": (16, 32, 48, 64, 96, 128, 160, 192, 256),
        "overlap": (0, 1, 2),
        "sharing": (0, 1, 2),
        "word_stages": (0, 3, 4, 6, 8),
    }

    def _device_refusal(self, device: Device) -> str | None:
        return None if device.compute_capability == 90 else "needs Hopper's wgmma and TMA (sm_90)"

    def _gemm_refusal(self, gemm: Gemm) -> str | None:
        return _tma_refusal(gemm)


def implicit_gemm_solvers() -> list[Solver]:
    return [loop(direction) for direction in FAMILIES for loop in (HopperImplicitGemm, ImplicitGemm)]
