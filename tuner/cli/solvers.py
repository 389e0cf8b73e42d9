"""`convtune solvers`."""

from collections.abc import Iterator
from typing import Any

from solvers.device import Device
from solvers.problem import Problem
from tuner.cli.common import DbOption, DeviceOption, JsonOption, resolve_device, takes_workload
from tuner.cli.output import print_json, print_lines, print_table
from tuner.workloads import Workload


@takes_workload
def solvers(
    workload: Workload, db: DbOption = None, device: DeviceOption = None, as_json: JsonOption = False
) -> None:
    """Say which solvers apply to each problem, and why the others do not."""
    target = resolve_device(device)
    for problem in workload.problems:
        verdicts = _verdicts(problem, target)
        if as_json:
            for verdict in verdicts:
                print_json(verdict)
            continue
        print_lines([f"{problem} on {target.name}"])
        ordered = sorted(verdicts, key=lambda row: not row["applicable"])
        rows = [(row["solver"], row["configs"] or None, row["reason"] or "applies") for row in ordered]
        print_table(("solver", "configs", "verdict"), rows, right=("configs",))
        print_lines([""])


def _verdicts(problem: Problem, device: Device) -> Iterator[dict[str, Any]]:
    from solvers.registry import all_solvers

    for solver in all_solvers().values():
        applicability = solver.is_applicable(problem, device)
        yield {
            "key": problem.key,
            "solver": solver.name,
            "applicable": bool(applicability),
            "reason": applicability.reason,
            "configs": len(solver.configs(problem, device)) if applicability else 0,
        }
