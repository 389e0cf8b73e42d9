"""The Hopper kernel's special ways of loading and storing, which random problems seldom reach."""

from solvers.problem import Problem
from solvers.registry import applicable
from tuner.contract.cases import Case

POINTWISE, WINDOW, STRIDED = "f1x1-p0x0-s1x1-d1x1", "f3x3-p1x1-s1x1-d1x1", "f3x3-p1x1-s2x2-d1x1"
PATHS = {
    "planes in 8-byte words": (f"fwd-fp16-NCHW-n3-c72-k24-g1-i14x14-{POINTWISE}", {"WORD_BYTES": 8}),
    "odd planes": (f"bwd-data-bf16-NCHW-n5-c24-k72-g1-i7x7-{POINTWISE}", {"ODD_PLANES": 1}),
    "odd planes on both sides": (f"bwd-weights-fp16-NCHW-n13-c72-k22-g1-i7x7-{POINTWISE}", {"ODD_PLANES": 1}),
    "fp32 planes in words": (f"bwd-weights-fp32-NCHW-n3-c40-k16-g1-i5x7-{POINTWISE}", {"A_IN_WORDS": 1}),
    "dy in words around a halo": (
        f"bwd-weights-fp16-NCHW-n2-c32-k24-g1-i6x10-{WINDOW}",
        {"B_IN_WORDS": 1, "SHARED_TAPS": 3},
    ),
    "diagonal blocks of packed weights": (
        f"fwd-fp16-NHWC-n2-c128-k128-g32-i9x9-{WINDOW}-bias",
        {"DIAGONAL_BLOCKS": 4},
    ),
    "diagonal blocks of weights in place": (
        "bwd-data-fp16-NHWC-n2-c128-k128-g4-i9x9-f3x3-p1x1-s2x2-d1x1",
        {"DIAGONAL_BLOCKS": 2, "B_ATOM_WIDTH": 32},
    ),
    "the diagonal of merged groups": (
        f"bwd-weights-fp16-NHWC-n2-c96-k48-g8-i6x6-{WINDOW}",
        {"STORES_DIAGONAL": 1},
    ),
    "a stem's stacked lines": (
        "fwd-fp16-NCHW-n2-c3-k24-g1-i21x22-f7x7-p3x3-s2x2-d1x1",
        {"STACKS": 1, "MAX_VECTOR": 0},
    ),
    "a patch embedding's gradient": (
        "bwd-weights-bf16-NDHWC-n2-c3-k24-g1-i4x32x48-f2x16x16-p0x0x0-s2x16x16-d1x1x1",
        {"STACKS": 1},
    ),
    "depth-to-space of w in place": (
        "bwd-data-fp16-NCHW-n2-c1-k34-g1-i1x1152-f1x256-p0x64-s1x128-d1x1",
        {"DEPTH_TO_SPACE": 1, "B_ATOM_WIDTH": 64},
    ),
    "depth-to-space of packed w": (
        "bwd-data-bf16-NHWC-n2-c3-k24-g1-i21x22-f7x7-p3x3-s2x2-d1x1-bias",
        {"ROW_TAPS": 1},
    ),
    "a cluster's split of K": (
        f"fwd-bf16-NHWC-n1-c128-k72-g1-i7x7-{WINDOW}-bias-residual-scale-relu",
        {"CLUSTER_SPLIT": 1},
    ),
    "a cluster's split of phases": (
        "bwd-data-fp32-NCHW-n1-c40-k136-g1-i9x9-f3x3-p1x1-s2x2-d1x1",
        {"CLUSTER_SPLIT": 1},
    ),
    "a cluster's inbox over its stages": (
        f"bwd-weights-fp16-NHWC-n2-c128-k128-g1-i20x20-{POINTWISE}",
        {"CLUSTER_SPLIT": 1, "TILE_M": 128, "TILE_N": 128},
    ),
    "windows of a stem": (
        "fwd-fp16-NCHW-n2-c3-k24-g1-i21x22-f7x7-p3x3-s2x2-d1x1-bias-relu",
        {"WINDOW_WORD_BYTES": 4},
    ),
    "windows of a stem's gradient": (
        "bwd-weights-bf16-NDHWC-n2-c3-k24-g1-i5x13x18-f3x3x3-p1x2x1-s1x2x2-d1x2x1",
        {"WINDOW_WORD_BYTES": 4},
    ),
    "windows in 8-byte words": (
        "fwd-bf16-NHWC-n3-c3-k96-g1-i24x28-f4x4-p0x0-s4x4-d1x1",
        {"WINDOW_WORD_BYTES": 8},
    ),
    "windows beside dy in words": (
        "bwd-weights-fp16-NCHW-n3-c3-k40-g1-i48x96-f16x16-p0x0-s16x16-d1x1",
        {"WINDOW_WORD_BYTES": 16, "B_IN_WORDS": 1},
    ),
    "windows of fp32 beside padded planes": (
        "bwd-weights-fp32-NCHW-n2-c3-k16-g1-i6x10-f3x3-p1x1-s1x1-d1x1-tf32",
        {"WINDOW_WORD_BYTES": 4},
    ),
    "slabs from planes, in pairs of pixels": (
        f"fwd-fp16-NCHW-n3-c72-k24-g1-i10x14-{WINDOW}-bias-residual-relu",
        {"TRANSPOSED_PIXELS": 2},
    ),
    "slabs from odd lines, under a long filter": (
        "bwd-data-bf16-NCHW-n2-c24-k40-g1-i1x331-f1x11-p0x25-s1x1-d1x5",
        {"TRANSPOSED_PIXELS": 1},
    ),
    "slabs from fp32 planes": (
        "fwd-fp32-NCDHW-n2-c40-k16-g1-i3x6x7-f2x3x3-p1x1x0-s2x1x1-d1x1x1",
        {"TRANSPOSED_PIXELS": 1},
    ),
    "TF32 from shared memory, swapped": (
        f"fwd-fp32-NHWC-n2-c40-k72-g1-i9x10-{WINDOW}-bias-residual-relu-tf32",
        {"A_IN_REGISTERS": 0, "SWAPPED": 1},
    ),
    "TF32 slabs from planes": (f"fwd-fp32-NCHW-n2-c40-k24-g1-i9x10-{WINDOW}-tf32", {"TRANSPOSED_PIXELS": 1}),
    "TF32 through registers": (
        f"bwd-weights-fp32-NHWC-n4-c40-k72-g1-i8x8-{WINDOW}-tf32",
        {"A_IN_REGISTERS": 1},
    ),
    "TF32 dy transposed by its copies": (
        f"bwd-weights-fp32-NHWC-n4-c40-k76-g1-i9x7-{WINDOW}-tf32",
        {"B_WORDS_TRANSPOSE": 1},
    ),
    "paired phases": (f"bwd-data-fp16-NCHW-n3-c72-k72-g1-i12x24-{STRIDED}-bias", {"TILE_PHASES": 2}),
    "paired phases of odd lines": (
        f"bwd-data-fp32-NCHW-n3-c40-k24-g1-i11x13-{STRIDED}-residual-scale-relu-tf32",
        {"TILE_PHASES": 2},
    ),
    "slabs of diagonal blocks": (
        f"fwd-fp16-NCHW-n2-c128-k128-g32-i9x10-{WINDOW}",
        {"TRANSPOSED_PIXELS": 2, "DIAGONAL_BLOCKS": 4},
    ),
    "weights gathered into diagonal blocks, beside slabs": (
        f"bwd-data-fp16-NCHW-n2-c128-k128-g32-i9x10-{WINDOW}-bias",
        {"GATHERED_TAPS": 9, "TRANSPOSED_PIXELS": 2, "DIAGONAL_BLOCKS": 4},
    ),
    "weights gathered for phases": (
        f"bwd-data-bf16-NCHW-n2-c48-k96-g4-i10x12-{STRIDED}",
        {"GATHERED_TAPS": 9, "TILE_PHASES": 2},
    ),
    "weights gathered beside a packed x": (
        f"fwd-bf16-NCHW-n2-c20-k70-g1-i11x9-{STRIDED}-relu",
        {"GATHERED_TAPS": 9},
    ),
    "TF32 weights transposed as they are gathered": (
        f"bwd-data-fp32-NHWC-n3-c72-k40-g1-i14x14-{POINTWISE}-tf32",
        {"GATHERED_TAPS": 1},
    ),
    "slabs by TMA": (f"fwd-bf16-NHWC-n3-c72-k24-g1-i10x14-{WINDOW}", {"SLABS": 1}),
    "depth-to-space of patches that start with dx": (
        "bwd-data-fp16-NCHW-n2-c40-k24-g2-i10x12-f3x3-p1x1-s2x2-d1x1-residual",
        {"STORES_ACROSS_LINES": 1},
    ),
    "dw's taps transposed": (f"bwd-weights-fp16-NCHW-n9-c72-k24-g1-i14x14-{WINDOW}", {"TRANSPOSES_TAPS": 1}),
    "fp8 pieces that share their partial sums within a first step": (
        f"fwd-fp8-NHWC-n2-c256-k64-g1-i28x28-{WINDOW}-scale-outfp8",
        {"TWO_PARTIAL_SUMS": 1, "TILE_M": 256, "TILE_WARPGROUPS": 1, "SHARED_TAPS": 3, "TILE_K_BYTES": 128},
    ),
    "a residual in odd planes": (
        f"fwd-fp16-NCHW-n3-c16-k72-g1-i7x7-{WINDOW}-bias-residual-gelu",
        {"RESIDUAL": 1, "STORE_VECTOR": 0},
    ),
}


def path_cases(name, device):
    """The cases that a search is offered on this path, best-ranked first."""
    key, choices = PATHS[name]
    macros = {f"CFG_{choice}": value for choice, value in choices.items()}
    problem = Problem.parse(key)
    return [
        Case(problem, solver, config)
        for solver in applicable(problem, device)
        if solver.name.endswith("-wgmma")
        for config in solver.candidates(problem, device)
        if any(
            macros.items() <= dict(each.constants).items()
            for each in solver.plan(problem, device, config).kernels
        )
    ]
