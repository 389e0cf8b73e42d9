"""The implicit-GEMM solvers: three directions, each with a portable and a Hopper main loop."""

from functools import lru_cache
from typing import ClassVar

from solvers.device import Device
from solvers.igemm.cost import cost_us
from solvers.igemm.gathered_b import GATHERED, gather_refusal
from solvers.igemm.gemm import lower, shareable_taps
from solvers.igemm.main_loop import MainLoop
from solvers.igemm.mma import MmaLoop
from solvers.igemm.patches import DEPTH_TO_SPACE, patch_refusal
from solvers.igemm.slabs import slab_refusal
from solvers.igemm.space import all_configs, likely_configs
from solvers.igemm.tiles import MAX_INDICES, Misfit
from solvers.igemm.tiling import MAX_FP32_TERMS, Tiling
from solvers.igemm.v4r1 import MAX_PHASES, PAIRED_PHASES, has_too_many_phases
from solvers.igemm.wgmma import WgmmaLoop
from solvers.igemm.windows import window_refusal
from solvers.ops.conv import OPTIONAL_FEATURES, Conv
from solvers.plan import Plan
from solvers.solver import Applicability, Config, Solver, refuse

FAMILIES = {"fwd": "igemm-fwd", "bwd-data": "igemm-v4r1-bwd-data", "bwd-weights": "igemm-bwd-weights"}
MAX_CHANNEL_PADDING = 256  # the widest tile
_WIDEST_STEP = {"depth_bytes": 128, "shares_taps": 0}


@lru_cache(maxsize=64)
def _tiling(loop: MainLoop, problem: Conv, device: Device, items: tuple[tuple[str, int], ...]) -> Tiling:
    """A first call checks, costs and plans the same config."""
    config = dict(items)
    to_space = config["interleave"] == DEPTH_TO_SPACE
    if to_space and (reason := patch_refusal(problem)):
        raise Misfit(reason)
    if not to_space and has_too_many_phases(problem):
        raise Misfit(f"only depth-to-space takes more than {MAX_PHASES} phases")
    if config.get("windows") and (reason := window_refusal(problem)):
        raise Misfit(reason)
    if config["shares_taps"] and (to_space or config.get("windows") or shareable_taps(problem) == 1):
        raise Misfit("the taps along the width cannot share a load")
    if slab_axes := config.get("slab_axes"):
        if reason := slab_refusal(problem, slab_axes):
            raise Misfit(reason)
        if to_space or config["windows"] or config["word_stages"]:
            raise Misfit("slabs rule out depth-to-space, windows and words")
    if config.get("keeps_b") == GATHERED:
        if reason := gather_refusal(problem):
            raise Misfit(reason)
        if to_space or config["windows"]:
            raise Misfit("depth-to-space and windows pack w in ways of their own")
    gemm = loop.lower(problem, config)
    if config["interleave"] == PAIRED_PHASES and not gemm.may_pair_phases:
        raise Misfit("pairs need a channels-first dx, a stride of 2 along the width, and no empty phase")
    if reason := loop.load_refusal(gemm):
        raise Misfit(reason)
    return loop.tiling(gemm, device, config)


class ImplicitGemm(Solver[Conv]):
    loop: ClassVar[MainLoop] = MmaLoop()
    parameters, defaults = loop.parameters, {"lookahead": 0, "block_tiles": 1, "persistent": 0}
    understands = OPTIONAL_FEATURES

    def __init__(self, direction: str) -> None:
        self.direction = direction
        self.name = FAMILIES[direction] + self.loop.suffix

    def is_applicable(self, problem: Conv, device: Device) -> Applicability:
        if problem.direction != self.direction:
            return refuse(f"computes {self.direction}, not {problem.direction}")
        if reason := self.loop.device_refusal(device):
            return refuse(reason)
        if problem.dtype == "fp8" and device.compute_capability < 89:
            return refuse("fp8 needs the tensor cores of sm_89 or later")
        if problem.c == problem.groups > 1 and problem.direction != "bwd-weights":
            return refuse("merging a depthwise layer's groups would spread a NaN across its channels")
        needs_patches = has_too_many_phases(problem)
        if needs_patches and (reason := patch_refusal(problem)):
            return refuse(f"the strides add up to more than {MAX_PHASES} phases, and {reason}")
        gemm = lower(problem, _WIDEST_STEP | {"interleave": DEPTH_TO_SPACE * needs_patches})
        lengths = [problem.n * gemm.plane, *[max(job.rows, job.pitch) for job in gemm.packs]]
        if max(lengths) > MAX_INDICES // 2:
            return refuse("indexes pixels in 32 bits, and there are about 2^30 or more")
        tap_channels = gemm.a_channels + MAX_CHANNEL_PADDING
        if max(problem.c, problem.k, gemm.taps * tap_channels) > 2**29:
            return refuse("indexes channels and taps in 32 bits, and there are more than 2^29")
        # The shortest sum that accuracy splits is exact fp32's, in steps of 8 channels (32 bytes).
        may_split = gemm.is_wgrad or gemm.max_taps * tap_channels > 8 * MAX_FP32_TERMS
        if may_split and gemm.result_elements > MAX_INDICES and not self.configs(problem, device):
            return refuse("a sum this long is split, which needs a result of under 2^31 elements")
        return Applicability(self.loop.load_refusal(gemm))

    def tiling(self, problem: Conv, device: Device, config: Config) -> Tiling:
        """Raises `Misfit`, with the reason, for a config that is not valid."""
        return _tiling(self.loop, problem, device, tuple(config.items()))

    def is_valid(self, problem: Conv, device: Device, config: Config) -> bool:
        try:
            self.tiling(problem, device, config)
        except Misfit:
            return False
        return True

    def configs(self, problem: Conv, device: Device) -> list[Config]:
        return [config for config, _ in all_configs(self.loop, problem, device)]

    def candidates(self, problem: Conv, device: Device) -> list[Config]:
        ranked = sorted(all_configs(self.loop, problem, device), key=lambda pair: cost_us(pair[1]))
        return [config for config, _ in ranked]

    def default_config(self, problem: Conv, device: Device) -> Config:
        """A call may be waiting, so this only ranks the likeliest configs."""
        likely = list(likely_configs(self.loop, problem, device))
        return min(likely or all_configs(self.loop, problem, device), key=lambda pair: cost_us(pair[1]))[0]

    def cost_us(self, problem: Conv, device: Device, config: Config) -> float:
        return cost_us(self.tiling(problem, device, config))

    def plan(self, problem: Conv, device: Device, config: Config) -> Plan:
        return self.loop.plan(self.tiling(problem, device, config))

    def plan_for_any_size(self, problem: Conv, device: Device, config: Config) -> Plan:
        """Split-K sets in as a layer shrinks, and takes other kernels. It is left out if that is cheap."""
        unsplit, max_us = {**config, "split_fill_percent": 0}, 2 * self.cost_us(problem, device, config)
        is_ok = self.is_valid(problem, device, unsplit) and self.cost_us(problem, device, unsplit) <= max_us
        return self.plan(problem, device, unsplit if is_ok else config)


class HopperImplicitGemm(ImplicitGemm):
    loop = WgmmaLoop()
    parameters, defaults = loop.parameters, {"cluster_splits": 1, "windows": 0, "slab_axes": 0, "keeps_b": 0}


def implicit_gemm_solvers() -> list[ImplicitGemm]:
    return [solver(direction) for direction in FAMILIES for solver in (HopperImplicitGemm, ImplicitGemm)]
