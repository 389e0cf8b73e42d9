"""`norm-bias`: the gradient of a convolution's bias. It has nothing to tune, as it only reads dy once."""

from dataclasses import replace

from solvers.device import Device
from solvers.norms.launches import bias_launch, merge_launch, partials_bytes, partials_params
from solvers.norms.tiling import MAX_PLANES, MAX_ROWS, MAX_STEPS, Tiling, View
from solvers.ops.norm import Norm
from solvers.plan import Plan, Pointer, ceil_div
from solvers.solver import APPLICABLE, Applicability, Config, Solver, refuse

_THREADS, _BLOCKS_PER_SM = 256, 4
_LINE_COLUMNS = 8  # vectors in a line of 128 bytes
_MAX_UNSPLIT_STEPS = 24  # which take about as long as the launch that adds up the splits
_MIN_SPLIT_STEPS = 8  # one batch of loads


def _tiling(problem: Norm, device: Device) -> Tiling:
    """By planes, unless rows have much wider vectors."""
    view, by_planes = View(problem, by_rows=True), View(problem, by_rows=False)
    columns = max(view.columns(view.least_channels(whole_groups=False)), _LINE_COLUMNS)
    if view.plane > 1 and (columns > _THREADS or 2 * by_planes.vector >= view.vector):
        view, columns = by_planes, min(ceil_div(_THREADS, by_planes.rows), _THREADS)
    tile = Tiling.of(view, columns, _THREADS, whole_groups=False)
    if tile.steps <= _MAX_UNSPLIT_STEPS:
        return tile
    splits = min(_BLOCKS_PER_SM * device.sm_count // tile.blocks, tile.steps // _MIN_SPLIT_STEPS)
    return replace(tile, splits=max(splits, ceil_div(tile.steps, MAX_STEPS)))


class BiasGradient(Solver[Norm]):
    name = "norm-bias"
    operation = "norm"

    def is_applicable(self, problem: Norm, device: Device) -> Applicability:
        if not device.is_gpu:
            return refuse("it needs a GPU")
        if problem.kind != "bias":
            return refuse("the problem is not a bias's gradient")
        if problem.count > MAX_ROWS or problem.c > MAX_PLANES:
            return refuse("there are more than 2^30 channels, or values in one")
        return APPLICABLE

    def cost_us(self, problem: Norm, device: Device, config: Config) -> float:
        return 2 + problem.floor_us(device)

    def plan(self, problem: Norm, device: Device, config: Config) -> Plan:
        tiling = _tiling(problem, device)
        if tiling.splits == 1:
            return Plan((bias_launch(tiling, partials_params(tiling, None)),))
        partials = partials_params(tiling, Pointer("workspace"))
        return Plan((bias_launch(tiling, partials), merge_launch(problem, partials)), partials_bytes(tiling))
