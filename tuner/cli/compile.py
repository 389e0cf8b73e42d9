"""`convtune compile`."""

import tuner
from solvers.cuda import pool
from tuner import settings
from tuner.cli.common import DeviceOption, JsonOption, resolve_device, takes_workload
from tuner.cli.output import fail, print_json, say
from tuner.select.choice import NoSolverError
from tuner.select.decide import Facts, decide
from tuner.select.stored import Stored
from tuner.workloads import Workload


@takes_workload
def compile(workload: Workload, device: DeviceOption = None, as_json: JsonOption = False) -> None:
    """Fill the kernel cache with what calls would run on a device. It needs no GPU, and times nothing."""
    target, chosen, solutions = resolve_device(device), settings.current(), []
    if not target.is_gpu:
        raise ValueError("the CPU has no kernels to compile: name a GPU, such as --device h100")
    for problem in workload.problems:
        try:
            if best := decide(problem, target, Facts(chosen, Stored(problem, target, chosen))).solution:
                solutions.append(best)
        except (tuner.NotTunedError, NoSolverError) as error:
            fail(error)

    cache, architecture = chosen.kernels, target.architecture
    kernels = list(dict.fromkeys(kernel for solution in solutions for kernel in solution.plan.kernels))
    new_count = sum(not cache.contains(kernel, architecture) for kernel in kernels)
    pool.resize(pool.usable_cores() - 1)
    pool.compile_now(kernels, cache, architecture)  # which also mends a damaged entry
    if not all(cache.path(kernel, architecture).exists() for kernel in kernels):
        raise OSError(f"cannot write the kernel cache, {chosen.cache_dir}")
    for best in solutions if as_json else ():
        print_json({"key": best.problem.key, "solver": best.solver, "kernels": len(best.plan.kernels)})
    say(f"{architecture}: {new_count} compiled, {len(kernels) - new_count} already in {chosen.cache_dir}")
