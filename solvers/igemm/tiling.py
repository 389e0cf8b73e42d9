"""A GEMM cut into tiles, steps and splits by one config, and what that takes on the device."""

import math

from solvers.device import Device
from solvers.igemm.gemm import Gemm
from solvers.igemm.packing import is_exact_fp32
from solvers.plan import ceil_div, round_up
from solvers.problem import MAX_SIZE
from solvers.solver import Config

# Values of the parameters `overlap` and `sharing`.
ALONE, TWO_BLOCKS, TWO_TEAMS = range(3)
SHARE_NOTHING, SHARE_IMAGE, SHARE_MATRIX = range(3)

MOST_STAGES = 16
BARRIER_BYTES = 16 + 24 * MOST_STAGES
SMALL_STAGING_BYTES = 12 * 1024
SPILL_BYTES = 1024  # of a stage, for the words past the ends of odd rows
RESERVED_SHARED_BYTES = 1024  # that the driver keeps for each block
MOST_INDICES = MAX_SIZE - 2**20  # which leaves room for the padding of the last tiles
# Tensor cores truncate as they add, and fp32 rounds. Longer sums are split to keep either error small.
MOST_TENSOR_TERMS, MOST_FP32_TERMS = 65536, 2048
RUN_BYTES = 8 << 20  # of the image, which every phase then reads from L2


def _slab(extent: int, count: int, element_bytes: int) -> int:
    """The widest row that divides a tile's extent, and pads `count` little more than a narrower one."""
    slabs = [size // element_bytes for size in (128, 64, 32) if extent % (size // element_bytes) == 0]
    return next(slab for slab in slabs if round_up(count, slab) <= 1.15 * round_up(count, slabs[-1]))


class Tiling:
    """`fits` says whether the kernels can run it. If not, the other attributes may be missing.

    It is built for every config that a search ranks, so it is plain arithmetic.
    """

    def __init__(self, gemm: Gemm, device: Device, config: Config) -> None:
        self.gemm, self.device = gemm, device
        self.is_portable = "stages" in config
        self.tile_m, self.tile_n, self.groups = config["tile_m"], config["tile_n"], config["warpgroups"]
        self.overlap, self.sharing = config.get("overlap", ALONE), config.get("sharing", SHARE_NOTHING)
        self.teams = 2 if self.overlap == TWO_TEAMS else 1
        self.swapped, self.interleaves = bool(config["swapped"]), bool(config["interleave"])
        self.depth_bytes = config["depth_bytes"]
        self.depth = self.depth_bytes // gemm.problem.element_bytes
        extents = self.tile_m, self.tile_n
        self.image_extent, self.matrix_extent = extents[::-1] if self.swapped else extents
        self.step_taps = 1 if gemm.reduces_pixels else gemm.width_taps
        self.parts = 2 if is_exact_fp32(gemm.problem) else 1
        self.warpgroups = self.groups * self.teams + 1 + bool(gemm.word_bytes)  # of a Hopper block
        fixed_stages = config.get("stages") or config["word_stages"]
        self.fits = (
            self._fit_words(config.get("word_stages", 0))
            and self._fit_registers()
            and self._lay_out_stage()
            and self._count_tiles(config["split_fill_percent"])
            and self._fit_shared_memory(fixed_stages)
        )

    def _fit_words(self, word_stages: int) -> bool:
        """A warp copies rows of 128 bytes, and only for its own block."""
        gemm = self.gemm
        if not (word_stages and gemm.word_bytes):
            return not word_stages
        row_bytes = (
            self.depth_bytes if gemm.reduces_pixels else self.image_extent * gemm.problem.element_bytes
        )
        shared = {SHARE_IMAGE: gemm.image, SHARE_MATRIX: gemm.matrix}.get(self.sharing)
        return row_bytes % 128 == 0 and self.overlap != TWO_BLOCKS and not (shared and shared.word_bytes)

    def _fit_registers(self) -> bool:
        self.row_tiles = self.tile_m // 64 // self.groups
        self.sums = self.row_tiles * self.tile_n // 2
        is_fp32 = self.gemm.problem.dtype == "fp32"
        if self.parts == 2:
            most_sums = 64
        elif is_fp32 or self.is_portable:
            most_sums = 128
        else:
            most_sums = 192 if self.warpgroups == 3 else 160
        return (
            (self.row_tiles in (1, 2) or (self.row_tiles == 4 and self.tile_n <= 64 and not is_fp32))
            and self.sums <= most_sums
            and (self.groups == 1 or self.overlap == ALONE)
            and not (is_fp32 and self.swapped)
            # The assembler wants one product to fit the registers that a thread starts with.
            and (self.tile_n <= 192 or self.warpgroups == 3)
        )

    def _lay_out_stage(self) -> bool:
        gemm, element_bytes = self.gemm, self.gemm.problem.element_bytes
        if gemm.slices > 1 and (self.tile_n != gemm.matrix_channels or self.sharing == SHARE_IMAGE):
            return False
        self.image_slab = self.matrix_slab = 0
        if gemm.has_halo_columns:
            self.image_slab = slab = self.image_extent // gemm.width_taps
            is_slab = slab in (16, 32, 64) and slab * gemm.width_taps == self.image_extent
            if not (
                is_slab and self.swapped and (gemm.image_channels < slab or gemm.image_channels % slab == 0)
            ):
                return False
        elif gemm.reduces_pixels and not gemm.image.planar:
            self.image_slab = _slab(self.image_extent, gemm.image.bundle_channels, element_bytes)
        elif gemm.image.word_bytes and not gemm.reduces_pixels:
            self.image_slab = 128 // element_bytes
        elif gemm.image.planar and not gemm.reduces_pixels:
            self.image_slab = _slab(self.image_extent, gemm.plane, element_bytes)
        if not gemm.matrix.planar:
            self.matrix_slab = _slab(self.matrix_extent // gemm.slices, gemm.matrix_channels, element_bytes)
        self.tap_rows = gemm.walks[2].offset_step if gemm.width_taps > 1 else 0
        halo_rows = (gemm.width_taps - 1) * self.tap_rows
        if gemm.has_halo_columns:
            self.image_rows = self.depth + halo_rows
            self.image_bytes = self.image_rows * self.image_slab * element_bytes
        else:
            self.image_rows = self.depth if self.image_slab else self.image_extent + halo_rows
            self.image_bytes = (self.image_extent + halo_rows) * self.depth_bytes
        matrices = self.step_taps * self.parts
        self.matrix_bytes = matrices * self.matrix_extent * self.depth_bytes // gemm.slices
        self.stage_bytes = round_up(self.image_bytes, 1024) + matrices * round_up(
            self.matrix_bytes // matrices, 1024
        )
        self.stage_bytes += SPILL_BYTES * gemm.has_odd_planes
        return True

    def _count_tiles(self, split_fill_percent: int) -> bool:
        gemm, problem = self.gemm, self.gemm.problem
        box_pixels = self.depth if gemm.reduces_pixels else self.image_slab
        self.plane = (
            round_up(gemm.plane, box_pixels) if gemm.pads_planes else gemm.plane + gemm.has_odd_planes
        )
        self.pixels = problem.n * self.plane
        if gemm.reduces_pixels:
            self.tap_channels = round_up(gemm.image_channels, self.image_slab or self.image_extent)
            image_indices, self.phases = gemm.taps * self.tap_channels, 1
            self.depth_blocks = self.most_steps = ceil_div(self.pixels, self.depth)
            self.mean_steps = float(self.most_steps)
        else:
            image_indices, self.phases = self.pixels, gemm.busy_phases if self.interleaves else gemm.phases
            self.depth_blocks = ceil_div(gemm.image_channels, self.depth)
            self.most_steps = self.depth_blocks * gemm.most_taps // self.step_taps
            self.mean_steps = self.depth_blocks * gemm.taps / self.step_taps / max(1, self.phases)
        if max(image_indices, self.pixels) > MOST_INDICES or not self.phases:
            return False
        # A pair of tiles that share an operand counts as one until the end.
        self.image_tiles = ceil_div(image_indices, self.image_extent << (self.sharing == SHARE_MATRIX))
        self.matrix_tiles = ceil_div(
            gemm.matrix_channels, self.matrix_extent << (self.sharing == SHARE_IMAGE)
        )
        self.cluster_blocks = 2 if self.sharing else 1
        run_blocks = self.matrix_tiles * gemm.bundles * self.cluster_blocks
        self.blocks_per_sm = 2 if self.overlap == TWO_BLOCKS or (self.is_portable and self.sums <= 64) else 1
        self.slots = (
            max(1, self.device.sm_count * self.blocks_per_sm // self.cluster_blocks) * self.cluster_blocks
        )
        self.runs = 1
        if self.phases > 1:
            image_bytes = self.pixels * gemm.image.channels * problem.element_bytes
            self.runs = max(
                1, min(image_bytes // RUN_BYTES, self.image_tiles * run_blocks // (2 * self.slots))
            )
        self.run_tiles = ceil_div(self.image_tiles, self.runs)
        self.unsplit_tiles = self.runs * self.run_tiles * self.phases * run_blocks
        self._split(split_fill_percent)
        self.tiles = self.unsplit_tiles * self.splits
        self.blocks = self.tiles if self.is_portable else min(self.tiles, self.slots)
        self.needs_reduction = self.splits > 1 or gemm.must_rearrange_weights
        return self.tiles <= MOST_INDICES and self._fit_second_pass()

    def _fit_second_pass(self) -> bool:
        """The passes after the main loop index in 32 bits."""
        gemm, problem = self.gemm, self.gemm.problem
        if self.needs_reduction:
            return not self.interleaves and gemm.result_elements <= MOST_INDICES
        if not self.interleaves:
            return True
        phase_elements = problem.n * problem.c * round_up(gemm.plane, 8)
        is_woven = gemm.phases > 1 and not gemm.result_has_rows_of_channels
        return is_woven and gemm.phases * phase_elements <= MOST_INDICES

    def _split(self, fill_percent: int) -> None:
        """As many splits as fill so much of the GPU once, and enough to keep the sums accurate."""
        self.splits = max(1, min(self.most_steps, self.slots * fill_percent // 100 // self.unsplit_tiles))
        if self.gemm.problem.dtype != "int8":
            most_terms = MOST_FP32_TERMS if self.parts == 2 else MOST_TENSOR_TERMS // self.depth
            needed = ceil_div(self.most_steps * self.step_taps, most_terms)
            self.splits = round_up(max(1, needed), self.splits)

    def _lay_out_staging(self) -> None:
        """As stores.cuh does."""
        gemm, problem = self.gemm, self.gemm.problem
        self.stores_sums = self.needs_reduction or (self.interleaves and problem.has_epilogue)
        self.is_fused = problem.has_epilogue and not self.stores_sums
        self.stages_residual = self.is_fused and problem.residual
        self.stored_bytes = 4 if self.stores_sums or problem.element_bytes != 2 else 2
        self.image_is_inner = gemm.reduces_pixels or not gemm.result_has_rows_of_channels
        self.rows_are_inner = self.image_is_inner != self.swapped
        columns = self.tile_n if self.tile_n <= 32 else 64
        lines, inner = (columns, 64) if self.rows_are_inner else (64, columns)
        padding_bytes = 32 if self.stored_bytes == 4 and not self.rows_are_inner else 16
        chunk_bytes = lines * (inner * self.stored_bytes + padding_bytes)
        self.chunks = self.staged_chunks = self.row_tiles * ceil_div(self.tile_n, columns)
        if not self.stages_residual:
            self.staged_chunks = math.gcd(self.chunks, 2 if 2 * chunk_bytes <= SMALL_STAGING_BYTES else 1)
        self.staging_bytes = self.staged_chunks * chunk_bytes
        self.table_bytes = 8 * (64 * self.row_tiles + round_up(self.tile_n, columns))
        if self.is_fused and problem.bias:
            self.table_bytes += 4 * (64 * self.row_tiles if self.swapped else self.tile_n)

    def _fit_shared_memory(self, fixed_stages: int) -> bool:
        self._lay_out_staging()
        consumers, budget_bytes = self.groups * self.teams, self.device.shared_bytes
        if self.is_portable:
            self.stages = fixed_stages
            sizes_bytes = self.stages * self.stage_bytes, consumers * self.staging_bytes
            self.shared_bytes = (sum if self.stages_residual else max)(
                sizes_bytes
            ) + consumers * self.table_bytes
            return self.shared_bytes <= budget_bytes
        other_bytes = BARRIER_BYTES + consumers * (self.table_bytes + self.staging_bytes)
        if self.blocks_per_sm == 2:
            budget_bytes = (budget_bytes - RESERVED_SHARED_BYTES) // 2
        # Stages that would never fill are left to the next kernel, which can then start beside this one.
        block_steps = ceil_div(self.tiles, self.blocks) * ceil_div(self.most_steps, self.splits)
        most_stages = min(MOST_STAGES, max(2, block_steps))
        self.stages = fixed_stages or min(most_stages, (budget_bytes - other_bytes) // self.stage_bytes)
        self.shared_bytes = self.stages * self.stage_bytes + other_bytes
        return self.stages >= 2 and self.shared_bytes <= budget_bytes
