"""The Hopper main loop, igemm_wgmma.cu: TMA and wgmma, persistent and warp-specialised."""

from typing import Any, ClassVar

from solvers.device import Device
from solvers.igemm import gathered_b, stages
from solvers.igemm.epilogue import epilogue_of
from solvers.igemm.gemm import Gemm
from solvers.igemm.main_loop import PARAMETERS, MainLoop, View, operands_param, views
from solvers.igemm.passes import kernel_of
from solvers.igemm.stages import ALONE, PINGPONG, TWO_BLOCKS
from solvers.igemm.tensors import Tensor
from solvers.igemm.tiles import MAX_NARROW_COLUMNS, Misfit, Tile, tile_of
from solvers.igemm.tiling import MIN_SPLIT_STEPS, MULTICAST_A, MULTICAST_B, Tiling, grid_of
from solvers.igemm.windows import windows_param
from solvers.plan import Launch, TensorMap
from solvers.problem import MAX_SIZE
from solvers.solver import Config

MAX_TMA_STRIDE = 8
TMA_OFFSET_BITS = {1: 16, 2: 8, 3: 5}  # of corners and offsets, by the number of spatial axes
MIN_HALVED_COLUMNS = 160  # each half reads the rows again, so narrower ones would wait for shared memory
MULTICAST_ACCUMULATORS, MULTICAST_STEPS = 48, 4  # a smaller tile does not repay a cluster's start
MAX_WINDOW_WORDS = 128  # of a tile in backward-weights


def _warpgroups(gemm: Gemm, tile: Tile, pingpong: bool) -> int:
    """Of a block: the consumers, a producer, and another that copies words."""
    return (2 if pingpong else tile.warpgroups) + 1 + bool(gemm.word_bytes)


def _a_in_registers(gemm: Gemm) -> bool:
    """wgmma reads TF32 from shared memory only if it is K-major, and truncates what was not rounded."""
    is_k_major = gemm.a.planar == gemm.is_wgrad
    is_ready = gemm.problem.tf32 and is_k_major and not gemm.a.word_bytes
    return gemm.problem.dtype == "fp32" and not is_ready


def _check_words(gemm: Gemm, tile: Tile, config: Config) -> None:
    if not gemm.word_bytes:
        raise Misfit("no operand has planes to copy in words")
    row_bytes = tile.k_bytes if gemm.is_wgrad else tile.a.extent * gemm.problem.element_bytes
    if row_bytes % 128 and (gemm.b.word_bytes or not gemm.window):
        raise Misfit("a warp copies planes in rows of 128 bytes")
    if gemm.window and tile.a.box[0] < 4 * gemm.window.word:
        raise Misfit("a warp copies four words of a window at once")
    if gemm.window and gemm.is_wgrad and tile.a.extent > MAX_WINDOW_WORDS * gemm.window.word:
        raise Misfit("the places of so many words do not fit in a producer's registers")
    multicast = {MULTICAST_A: gemm.a, MULTICAST_B: gemm.b}.get(config["sharing"])
    if config["overlap"] == TWO_BLOCKS or (multicast and multicast.word_bytes):
        raise Misfit("words need the SM's registers for one block, and cannot be multicast")


def _max_accumulators(gemm: Gemm, tile: Tile, pingpong: bool) -> int:
    """A consumer has 224 registers in a block of three warpgroups, else 200. Addresses take 32 to 40.
    fp32 stores and an A in registers take more, and exact fp32 a second set of accumulators."""
    if gemm.transposes_a:  # the producer keeps its share, which leaves 168
        return 64 // tile.b_parts if tile.a_in_registers else 128
    if tile.a_in_registers or gemm.gathers_b:  # the latter follows the steps' taps
        return 128 // tile.b_parts
    return 192 if _warpgroups(gemm, tile, pingpong) == 3 and gemm.problem.dtype != "fp32" else 160


def _pieces(gemm: Gemm, tile: Tile, pingpong: bool) -> tuple[int, int]:
    """One wgmma's columns, and how many partial sums of that size fp8 holds beside its totals."""
    if gemm.problem.dtype != "fp8":
        return tile.n // gemm.diagonal_blocks, 0
    spare = _max_accumulators(gemm, tile, pingpong) - tile.accumulators
    for columns in (tile.n, tile.n // 2) if tile.n >= MIN_HALVED_COLUMNS else (tile.n,):
        if columns <= spare:  # each partial sum takes half as many registers
            return columns, 2
    return tile.n // (2 if tile.n > MAX_NARROW_COLUMNS else 1), 1


def _check_registers(gemm: Gemm, tile: Tile, overlap: int) -> None:
    if tile.warpgroups > 1 and overlap != ALONE:
        raise Misfit("an SM has registers for two consumer warpgroups")
    pingpong = overlap == PINGPONG
    if gemm.transposes_a and _warpgroups(gemm, tile, pingpong) < 3:
        raise Misfit("transposing would spill the 128 registers that a block with one consumer starts with")
    columns, partial_sums = _pieces(gemm, tile, pingpong)
    most = _max_accumulators(gemm, tile, pingpong) - partial_sums * columns // 2
    if tile.accumulators > most or (tile.n > MAX_NARROW_COLUMNS and _warpgroups(gemm, tile, pingpong) != 3):
        raise Misfit("the accumulators do not fit in registers")


def _tensor_maps(gemm: Gemm, view: View | None, box: tuple[int, int]) -> list[Any]:
    if not view:
        return [None]
    element_bytes, used = gemm.problem.element_bytes, (2, 1, 0)[: view.rank]
    layout = element_bytes, view.sizes, tuple([stride * element_bytes for stride in view.strides[1:]])
    lower_corner = tuple([view.axes[i].lower for i in used])
    upper_corner = tuple([view.axes[i].upper(gemm.positions[i]) for i in used])
    im2col = lower_corner, upper_corner, tuple([view.axes[i].stride for i in used])
    shape = *layout, box if used else (*box, 1), *im2col
    return [TensorMap(start, *shape, rounds_to_tf32=gemm.problem.tf32) for start in view.pointers]


def _planes_param(tiling: Tiling, tensor: Tensor) -> dict[str, Any] | None:
    """The `Planes` of words.cuh. A plane is one line, unless the halo pads each of its rows."""
    if not tensor.word_bytes or not tensor.planar:
        return None
    plane, has_halo = tensor.plane, tiling.gemm.has_halo_columns
    line, padded = (tensor.sizes[2], tiling.gemm.positions[2]) if has_halo else (plane, tiling.grid.plane)
    sizes = {"images": tensor.images, "channels": tensor.channels, "plane": plane, "lines": plane // line}
    return {"start": tensor.pointer, "line": line, "padded_line": padded, **sizes}


class WgmmaLoop(MainLoop):
    suffix, pipelining, skips_zero_blocks = "-wgmma", "overlap", True
    parameters: ClassVar = {
        **PARAMETERS,
        "tile_n": (16, 32, 48, 64, 96, 128, 160, 192, 256),
        "overlap": (ALONE, TWO_BLOCKS, PINGPONG),
        "sharing": (0, MULTICAST_A, MULTICAST_B),
        "word_stages": (0, 3, 4, 6, 8),
        "cluster_splits": (1, 2, 3, 4, 6, 8),
        "windows": (0, 1),
        "slab_axes": (0, 1, 2),
        "keeps_b": (0, gathered_b.IN_STAGES, gathered_b.GATHERED),
    }
    likely_tiles: ClassVar = [
        *((64, tile_n, 1, ALONE) for tile_n in (16, 32, 64, 96, 192)),
        *((64, tile_n, 1, PINGPONG) for tile_n in (128, 256)),
        *((128, tile_n, 1, PINGPONG) for tile_n in (16, 64, 128, 192)),
        *((128, tile_n, 2, ALONE) for tile_n in (64, 96, 128, 192, 256)),
        *((256, tile_n, 2, ALONE) for tile_n in (32, 160)),
    ]
    # One warpgroup promotes its partial sums while the other has the tensor cores.
    likely_fp8_tiles: ClassVar = [(256, 128, 2, ALONE), (64, 128, 1, TWO_BLOCKS)]

    def device_refusal(self, device: Device) -> str | None:
        return None if device.compute_capability == 90 else "needs Hopper's wgmma and TMA (sm_90)"

    def load_refusal(self, gemm: Gemm) -> str | None:
        bits, gathered = TMA_OFFSET_BITS[gemm.rank], gemm.axes * gemm.a_is_im2col + gemm.b_axes
        for axis, positions in zip(gathered, gemm.positions * 2, strict=False):
            if axis.stride > MAX_TMA_STRIDE:
                return f"TMA takes strides up to {MAX_TMA_STRIDE}, not {axis.stride}"
            half, upper = 1 << bits - 1, axis.upper(positions)
            if axis.reach >= 2 * half or not (-half <= axis.lower < half and -half <= upper < half):
                return f"the padding or the filter's span is beyond TMA's {bits} bits for {gemm.rank} axes"
        return None

    def cluster_splits(self, tiling: Tiling) -> list[int]:
        """Those that the GPU has room for, if each tile gets one."""
        grid = tiling.grid
        limit = min(grid.slots * grid.splits // grid.tiles, grid.max_steps // MIN_SPLIT_STEPS)
        return [blocks for blocks in self.parameters["cluster_splits"] if 1 < blocks <= limit]

    def options(self, tiling: Tiling) -> list[Config]:
        grid = tiling.grid
        options: list[Config] = [{"cluster_splits": blocks} for blocks in self.cluster_splits(tiling)]
        is_large = tiling.tile.accumulators >= MULTICAST_ACCUMULATORS and grid.max_steps >= MULTICAST_STEPS
        if tiling.pipeline.blocks_per_sm == 1 and is_large:
            # With an odd count, the last cluster has an idle block. Beyond 8 tiles that is a tenth at most.
            pairs = {MULTICAST_A: grid.b_tiles, MULTICAST_B: grid.a_tiles}
            options += [{"sharing": value} for value, tiles in pairs.items() if tiles % 2 == 0 or tiles > 8]
        may_keep_b = grid.tiles > 2 * grid.slots and not tiling.gemm.gathers_b
        return [*options, {"keeps_b": gathered_b.IN_STAGES}] if may_keep_b else options

    def tiling(self, gemm: Gemm, device: Device, config: Config) -> Tiling:
        tile, overlap, multicast = (
            tile_of(gemm, config, _a_in_registers(gemm)),
            config["overlap"],
            config["sharing"],
        )
        _check_registers(gemm, tile, overlap)
        if gemm.window and not config["word_stages"]:
            raise Misfit("windows are copied in words")
        if config["word_stages"]:
            _check_words(gemm, tile, config)
        if gemm.gathers_b and (reason := gathered_b.size_refusal(gemm.problem, gemm.merged_groups)):
            raise Misfit(reason)
        if gemm.diagonal_blocks > 1 and multicast == MULTICAST_A:
            raise Misfit("a block-diagonal tile has no neighbour with the same A")
        grid = grid_of(gemm, tile, config, device.sm_count * stages.blocks_per_sm_of(config), multicast)
        if config["keeps_b"]:
            grid = stages.grid_that_keeps_b(gemm, grid)
        epilogue = epilogue_of(gemm, tile, grid.splits, config["interleave"] == 1)
        pipeline = stages.pipeline_of(gemm, tile, grid, epilogue, device, config)
        pipeline = pipeline._replace(waits_to_promote=_pieces(gemm, tile, pipeline.pingpong)[1] == 1)
        return Tiling(gemm, device, tile, grid, epilogue, pipeline)

    def launch(self, tiling: Tiling, choices: dict[str, int], params: dict[str, Any]) -> Launch:
        gemm, _, tile, grid, _, pipeline = tiling
        a, b = views(tiling, gemm.rank)
        rows, columns = (tile.b, tile.a) if tile.swapped else (tile.a, tile.b)
        wgmma_columns, partial_sums = _pieces(gemm, tile, pipeline.pingpong)
        b_loading_tiles = pipeline.stages // grid.max_steps * grid.slots if pipeline.keeps_b else MAX_SIZE
        choices |= {
            "pingpong": pipeline.pingpong,
            "a_in_words": gemm.a.word_bytes > 0,
            "b_in_words": gemm.b.word_bytes > 0,
            "word_bytes": (gemm.b.word_bytes if gemm.window else gemm.word_bytes) or 4,
            "window_word_bytes": gemm.a.word_bytes if gemm.window else 0,
            "transposed_pixels": gemm.slab.transposed_pixels if gemm.slab else 0,
            "b_words_transpose": gemm.transposes_b,
            "odd_planes": gemm.has_odd_planes,
            "wgmma_columns": wgmma_columns,
            "two_partial_sums": partial_sums == 2,
            "alternates": partial_sums == 1 and tile.warpgroups == 2,
            "rows_mn_major": rows.atom_width > 0,
            "columns_mn_major": columns.atom_width > 0,
        }
        params |= {
            "a": None if gemm.transposes_a else _tensor_maps(gemm, a, tile.a.box)[0],
            "b": _tensor_maps(gemm, b, tile.b.box),
            "stages": pipeline.stages,
            "a_is_ready": bool(gemm.packs) and not gemm.a.is_packed,
            "b_is_ready": bool(gemm.packs) and not gemm.b.is_packed,
            "inbox_start_bytes": pipeline.inbox_bytes and pipeline.shared_bytes - pipeline.inbox_bytes,
            "b_loading_tiles": b_loading_tiles,
            "gathered_b": stages.gathered_b_param(tiling),
            "slabs": stages.slabs_param(tiling),
            "a_planes": _planes_param(tiling, gemm.a),
            "b_planes": _planes_param(tiling, gemm.b),
            "windows": gemm.window and windows_param(gemm.problem, gemm.window, grid.plane),
            "operands": operands_param(tiling, a, b),
        }
        kernel = kernel_of("wgmma", gemm.problem, tiling.epilogue.is_fused, **choices)
        blocks = grid.tiles if grid.cluster_splits > 1 else min(grid.tiles, grid.slots)
        threads = 128 * _warpgroups(gemm, tile, pipeline.pingpong)
        cluster = 2 if grid.multicast else grid.cluster_splits
        return Launch(kernel, (blocks, 1, 1), threads, params, pipeline.shared_bytes, cluster)
