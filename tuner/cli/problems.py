"""`convtune problems`."""

from solvers.problem import Problem
from tuner.cli.common import DeviceOption, JsonOption, takes_workload
from tuner.cli.output import print_table
from tuner.workloads import Workload
from tuner.workloads.rows import problem_row


@takes_workload
def problems(workload: Workload, device: DeviceOption = None, as_json: JsonOption = False) -> None:
    """List the distinct problems, the costliest first. --db and --device say whose --misses."""
    print_table([(problem_row if as_json else _cells)(*pair) for pair in workload.counted], as_json)


def _cells(problem: Problem, count: int) -> dict[str, object]:
    gflop, megabytes = f"{problem.flops / 1e9:.3f}", f"{problem.total_bytes / 1e6:.2f}"
    return {"count": count, "GFLOP": gflop, "MB": megabytes, "problem": problem}
