"""`convtune solvers`."""

from solvers.registry import all_solvers
from tuner.cli.common import DeviceOption, JsonOption, resolve_device, takes_workload
from tuner.cli.output import print_json, print_lines
from tuner.reports.tables import aligned
from tuner.workloads import Workload


@takes_workload
def solvers(workload: Workload, device: DeviceOption = None, as_json: JsonOption = False) -> None:
    """Say which solvers apply to each problem, and why the others do not."""
    target = resolve_device(device)
    for problem in workload.problems:
        rows = []
        for name, solver in all_solvers().items():
            verdict = solver.is_applicable(problem, target)
            configs = len(solver.configs(problem, target)) if verdict else 0
            rows.append({"solver": name, "configs": configs or None, "verdict": verdict.reason or "applies"})
            if as_json:
                fields = {"applicable": bool(verdict), "reason": verdict.reason, "configs": configs}
                print_json({"key": problem.key, "solver": name, **fields})
        if not as_json:
            rows.sort(key=lambda row: not row["configs"])
            print_lines([f"{problem} on {target.name}", *aligned(rows), ""])
