"""Print the most that mma.sync can do on this GPU, in fp16 on random values: the portable loop's ceiling."""

import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from solvers.dtypes import TYPES
from solvers.plan import Kernel, Launch, Plan, Pointer
from solvers.problem import Problem
from tuner import settings
from tuner.tuning.measure.gpu import Gpu

THREADS, ROUNDS = 256, 500
WARP_ROUND_FLOPS = 2 * 64 * 64 * 16


def main() -> None:
    gpu = Gpu(0, settings.current().kernels)
    blocks = gpu.device.sm_count
    kernel = Kernel.of(Path(__file__).with_suffix(".cu"), dtype=TYPES["fp16"].code)
    params = {"operands": Pointer("x"), "sums": Pointer("y"), "rounds": ROUNDS}
    # Only for its buffers: a random x, and a y with room for a float from each thread.
    rig = gpu.rig(Problem(dtype="fp16", n=blocks, c=32, k=32, input=(THREADS,), filter=(1,)), sets=1)
    stopwatch = rig.stopwatch(rig.bind(Plan((Launch(kernel, (blocks, 1, 1), THREADS, params),))), calls=10)
    times_us = []
    for _ in range(7):
        stopwatch.start()
        times_us.append(stopwatch.time_us())
    flops = blocks * THREADS // 32 * ROUNDS * WARP_ROUND_FLOPS
    print(f"{gpu.device.name}: {flops / statistics.median(times_us) / 1e6:.0f} TFLOP/s")


if __name__ == "__main__":
    main()
