"""`convtune problems`."""

from tuner.cli.common import DbOption, DeviceOption, JsonOption, takes_workload
from tuner.cli.output import print_json, print_table
from tuner.workloads import Workload
from tuner.workloads.records import problem_record


@takes_workload
def problems(
    workload: Workload, db: DbOption = None, device: DeviceOption = None, as_json: JsonOption = False
) -> None:
    """List the distinct problems, the costliest first. --db and --device say whose --misses."""
    counted = workload.counted
    if as_json:
        for problem, count in counted:
            print_json(problem_record(problem, count))
        return
    rows = [(count, f"{p.flops / 1e9:.3f}", f"{p.total_bytes / 1e6:.2f}", p.key) for p, count in counted]
    print_table(("count", "GFLOP", "MB", "problem"), rows, right=("count", "GFLOP", "MB"))
