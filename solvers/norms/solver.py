"""The GPU solvers of batch and group norms. They differ in whether one block sees all of a sum."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import ClassVar

from solvers.device import RESERVED_SHARED_BYTES, Device
from solvers.norms import cost
from solvers.norms.launches import (
    held_step_bytes,
    merge_launch,
    needs_sums,
    partials_bytes,
    partials_params,
    passes_launch,
    shared_layout,
)
from solvers.norms.tiling import MAX_PLANES, MAX_ROWS, MAX_STEPS, Tiling, View
from solvers.ops.norm import Norm
from solvers.plan import Plan, Pointer, ceil_div
from solvers.solver import APPLICABLE, Applicability, Config, Solver, refuse

# An on-chip block reads again from L2 what its shared memory does not hold. Beyond this, L2 has lost it too.
MAX_ON_CHIP_BYTES = 2**21
# A merging launch costs the host time too, which only a large x hides. On a small one it is only worth trying
# where a tile has more partial sums than a block adds up in a few microseconds.
_MIN_MERGED_X_BYTES = 2**25
_MAX_UNMERGED_PARTIALS = 2**14

_TILE_PARAMETERS = {
    "by_rows": (0, 1),
    "columns": (1, 2, 4, 8, 16, 32, 64, 128, 256, 512),
    "threads": (128, 256, 512, 1024),
}

_view = lru_cache(maxsize=64)(View)


class _TiledSolver(Solver[Norm]):
    """A block has at most `threads` threads, and a tile at most `columns` columns: see tiling.py."""

    operation = "norm"
    understands = ("shift",)
    whole_groups: ClassVar[bool]

    def is_applicable(self, problem: Norm, device: Device) -> Applicability:
        if not device.is_gpu:
            return refuse("it needs a GPU")
        if not problem.has_statistics:
            return refuse("it is no batch or group norm")
        if problem.pixels * (problem.n if problem.kind == "batch" else 1) > MAX_ROWS:
            return refuse("a channel has more than 2^30 values")
        if problem.c * (problem.n if problem.kind == "group" else 1) > MAX_PLANES:
            return refuse("there are more than 2^30 channels with sums of their own")
        return APPLICABLE

    def is_valid(self, problem: Norm, device: Device, config: Config) -> bool:
        view, columns = _view(problem, bool(config["by_rows"])), config["columns"]
        least_columns = view.columns(view.least_channels(self.whole_groups))
        return view.is_possible and least_columns <= columns <= config["threads"] <= view.max_threads

    def _tiles(self, problem: Norm) -> Iterator[dict[str, int]]:
        """The narrowest tiles that are worth trying. Wider ones leave more partial sums or fewer blocks."""
        for by_rows, threads in itertools.product(_TILE_PARAMETERS["by_rows"], _TILE_PARAMETERS["threads"]):
            view = _view(problem, bool(by_rows))
            if not view.is_possible or threads > view.max_threads:
                continue
            # Each lane should get two rows, and a row's run should fill a sector.
            wanted = min(max(2 * threads // view.rows, 2 * by_rows), view.columns(problem.c), threads)
            least = max(wanted, view.columns(view.least_channels(self.whole_groups)))
            widths = [columns for columns in _TILE_PARAMETERS["columns"] if least <= columns <= threads]
            for columns in widths[: 5 if by_rows else 2]:
                yield {"by_rows": by_rows, "columns": columns, "threads": threads}

    def tiling(self, problem: Norm, device: Device, config: Config) -> Tiling:
        view = _view(problem, bool(config["by_rows"]))
        return Tiling.of(view, config["columns"], config["threads"], self.whole_groups)


class SplitNorm(_TiledSolver):
    """One launch leaves partial sums, and the next adds them up and writes the result.

    The rows are split until each SM gets `sm_threads` threads. With `merges`, a launch in between adds the
    splits once, so that the blocks of the second pass need not each do it.
    """

    name = "norm-split"
    whole_groups = False
    parameters: ClassVar[Mapping[str, tuple[int, ...]]] = {
        **_TILE_PARAMETERS,
        "sm_threads": (128, 256, 512, 1024, 2048, 4096, 8192),
        "merges": (0, 1),
    }

    def is_valid(self, problem: Norm, device: Device, config: Config) -> bool:
        has_something_to_merge = needs_sums(problem) or not config["merges"]
        fills_an_sm = config["sm_threads"] >= config["threads"]
        return super().is_valid(problem, device, config) and has_something_to_merge and fills_an_sm

    def configs(self, problem: Norm, device: Device) -> list[Config]:
        distinct: dict[object, Config] = {}
        is_large = problem.size_bytes("x") >= _MIN_MERGED_X_BYTES
        for tile in self._tiles(problem):
            resident = _view(problem, bool(tile["by_rows"])).max_threads
            for sm_threads in (resident // 4, resident // 2, resident, 4 * resident):
                config = {**tile, "sm_threads": max(sm_threads, tile["threads"]), "merges": 0}
                tiling = self.tiling(problem, device, config)
                distinct.setdefault(tiling, config)
                partials = max(tiling.tile_channels, tiling.view.group_channels) * tiling.splits
                could_pay = is_large or partials > _MAX_UNMERGED_PARTIALS
                if could_pay and tiling.splits > 1 and needs_sums(problem):
                    distinct.setdefault((tiling, "merged"), config | {"merges": 1})
        return list(distinct.values())

    def tiling(self, problem: Norm, device: Device, config: Config) -> Tiling:
        tile = super().tiling(problem, device, config)
        blocks = device.sm_count * (config["sm_threads"] // config["threads"])
        splits = min(blocks // tile.blocks, ceil_div(tile.steps, 2))
        return replace(tile, splits=max(splits, ceil_div(tile.steps, MAX_STEPS)))

    def cost_us(self, problem: Norm, device: Device, config: Config) -> float:
        return cost.split_us(self.tiling(problem, device, config), device, bool(config["merges"]))

    def plan(self, problem: Norm, device: Device, config: Config) -> Plan:
        tiling = self.tiling(problem, device, config)
        if not needs_sums(problem):
            return Plan((passes_launch(tiling, partials_params(tiling, None), first=False, second=True),))
        partials, workspace_bytes = partials_params(tiling, Pointer("workspace")), partials_bytes(tiling)
        launches = [passes_launch(tiling, partials, first=True, second=False)]
        if config["merges"] and tiling.splits > 1:
            merged, unsplit = Pointer("workspace", workspace_bytes), replace(tiling, splits=1)
            launches.append(merge_launch(problem, partials, merged))
            partials = partials_params(unsplit, merged)
            workspace_bytes += partials_bytes(unsplit)
        return Plan((*launches, passes_launch(tiling, partials, first=False, second=True)), workspace_bytes)


class OnChipNorm(_TiledSolver):
    """A block takes whole groups or channels, and holds them in shared memory between its two passes.

    Only a group norm's dweight and dbias, which are sums over the images, take a second launch.
    """

    name = "norm-on-chip"
    whole_groups = True
    parameters: ClassVar[Mapping[str, tuple[int, ...]]] = _TILE_PARAMETERS

    def is_applicable(self, problem: Norm, device: Device) -> Applicability:
        if not (applicability := super().is_applicable(problem, device)):
            return applicability
        if not needs_sums(problem):
            return refuse("there is nothing to sum")
        if problem.count * problem.element_bytes > MAX_ON_CHIP_BYTES:
            return refuse("the values of one mean take more than 2 MB")
        if not any(self.is_valid(problem, device, config) for config in self._tiles(problem)):
            return refuse("no block has enough threads for a whole group")
        return APPLICABLE

    def is_valid(self, problem: Norm, device: Device, config: Config) -> bool:
        return (
            super().is_valid(problem, device, config)
            and self.tiling(problem, device, config).steps <= MAX_STEPS
        )

    def configs(self, problem: Norm, device: Device) -> list[Config]:
        valid = (config for config in self._tiles(problem) if self.is_valid(problem, device, config))
        return list({self.tiling(problem, device, config): config for config in valid}.values())

    def held_steps(self, tiling: Tiling, device: Device) -> int:
        """As many as fit beside the other blocks that the SM has registers for, and gets."""
        blocks = min(tiling.view.max_threads // tiling.threads, ceil_div(tiling.blocks, device.sm_count))
        share_bytes = (device.shared_bytes + RESERVED_SHARED_BYTES) // blocks - RESERVED_SHARED_BYTES
        room_bytes = share_bytes - shared_layout(tiling)[1] - 256  # the two arrays are padded to 128 bytes
        steps = max(0, min(tiling.steps, room_bytes // sum(held_step_bytes(tiling))))
        # Shared memory is taken from L1, which the backward pass needs for its twice as many loads in flight.
        # Holding a part only repays that for most of a plane.
        least_steps = tiling.steps if tiling.view.by_rows else 0.75 * tiling.steps
        return steps if steps >= least_steps or tiling.view.problem.direction == "fwd" else 0

    def cost_us(self, problem: Norm, device: Device, config: Config) -> float:
        tiling = self.tiling(problem, device, config)
        return cost.on_chip_us(tiling, device, self.held_steps(tiling, device))

    def plan(self, problem: Norm, device: Device, config: Config) -> Plan:
        tiling = self.tiling(problem, device, config)
        sums_images = problem.parameter_gradients and tiling.view.images > 1
        partials = partials_params(tiling, Pointer("workspace") if sums_images else None)
        held_steps = self.held_steps(tiling, device)
        both = passes_launch(tiling, partials, first=True, second=True, held_steps=held_steps)
        if not sums_images:
            return Plan((both,))
        return Plan((both, merge_launch(problem, partials)), partials_bytes(tiling))
