"""Chooses for a problem that has no record, from its neighbours' records and the solvers' costs."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from itertools import chain, islice, product
from operator import attrgetter

from solvers import registry
from solvers.device import Device, siblings
from solvers.problem import CLOSE_DISTANCE, Problem
from solvers.solver import Config, Solver
from tuner import settings as settings_module
from tuner.select import records
from tuner.select.choice import TIE_RATIO, Solution, cheapest_launch_first
from tuner.select.estimates import Estimate, Estimator
from tuner.select.neighbours import Neighbours, Store, nearest
from tuner.settings import Settings

NEIGHBOURS = 6
MAX_BORROWED = 4  # configs of one solver that are scored while a call waits
ALIKE_DISTANCE = 1.0  # within it, what was measured best is trusted over what the cost model would change
NEAR_FLOOR_US = 10.0  # above the roofline, launches included
BEATEN_RATIO = 1.05  # a solver that every neighbour measured this much slower than another comes last
COMPILED_MARGIN = 1.05  # a kernel this near the best is taken if that saves compiling

_time_us = attrgetter("time_us")


def _or_usual(stores: Sequence[Store], settings: Settings) -> Sequence[Store]:
    return stores or (records.user_records(settings), records.SHIPPED)


def neighbour_configs(
    problem: Problem,
    device: Device,
    limit: int = 8,
    stores: Sequence[Store] = (),
    settings: Settings | None = None,
) -> list[tuple[Solver, Config]]:
    """Near problems' winners that are valid for this one, the most promising first: seeds for a search."""
    settings = settings or settings_module.current()
    solvers = registry.applicable(problem, device, settings.only_solver)
    neighbours = nearest(problem, device, _or_usual(stores, settings), max(NEIGHBOURS, limit), settings)
    estimator = Estimator(problem, device, solvers, neighbours)
    candidates = sorted(chain.from_iterable(map(estimator.borrowed, solvers)), key=_time_us)
    return [(candidate.solver, candidate.config) for candidate in candidates[:limit]]


def time_over_pytorchs(solution: Solution, settings: Settings) -> float | None:
    """Its solver's, on the nearest shipped problem that has both times. None if there is no close one."""
    neighbours = nearest(solution.problem, solution.device, [records.SHIPPED], NEIGHBOURS, settings)
    for neighbour in (neighbour for distance, neighbour in neighbours if distance <= CLOSE_DISTANCE):
        own = neighbour.records.get(solution.solver)
        if own and (pytorch_us := records.SHIPPED.lookup(neighbour.device_name, neighbour.key).torch_us):
            return own[0].time_us / pytorch_us
    return None


def _is_close(neighbours: Neighbours, distance: float) -> bool:
    return bool(neighbours) and neighbours[0][0] <= distance


def _beaten(neighbours: Neighbours, applies: Callable[[str], bool]) -> set[str]:
    """The solvers that lost clearly wherever they were measured, to one that applies here.

    They are not scored. With each shipped layer left out in turn, scoring them, even with a handicap, chose
    worse more often than better: the cost models err by more than near problems differ.
    """
    measured, close = set[str](), set[str]()
    for _, neighbour in neighbours if _is_close(neighbours, CLOSE_DISTANCE) else ():
        times_us = {name: found[0].time_us for name, found in neighbour.records.items()}
        best_us = next((us for name, us in times_us.items() if applies(name)), 0)
        measured.update(times_us)
        close.update(name for name, us in times_us.items() if us <= BEATEN_RATIO * best_us)
    return measured - close


def _is_good_enough(
    problem: Problem, device: Device, borrowed: Sequence[Estimate], neighbours: Neighbours
) -> bool:
    """Whether the solvers' defaults, which take milliseconds to find, are unlikely to repay that.

    All that is borrowed may suit a problem badly, say by packing planes that could be read in place.
    """
    max_us = problem.floor_us(device) + NEAR_FLOOR_US
    is_near_floor = any(estimate.time_us <= max_us for estimate in borrowed)
    return _is_close(neighbours, CLOSE_DISTANCE if is_near_floor else ALIKE_DISTANCE)


def _siblings_winner(problem: Problem, device: Device, stores: Sequence[Store]) -> Solution | None:
    """What won this very problem on the same chip. No neighbour says more, and this needs no costs."""
    for sibling, store in product(siblings(device), stores):
        timings = store.timings(sibling.name, problem.key)
        tied = [timing for timing in timings if timing.time_us <= TIE_RATIO * timings[0].time_us]
        solutions = []
        for name, stored_config, _ in tied:
            solver = registry.all_solvers().get(name)
            config = {**solver.defaults, **stored_config} if solver else {}
            if solver and solver.is_applicable(problem, device) and solver.accepts(problem, device, config):
                solutions.append(Solution(name, config, None, "predicted", problem, device))
        if solutions:
            return cheapest_launch_first(solutions, [0] * len(solutions))[0]
    return None


def predict(
    problem: Problem,
    device: Device,
    settings: Settings,
    unsafe: Collection[tuple[object, ...]] = (),
    stores: Sequence[Store] = (),
) -> Iterator[Solution]:
    """Each applicable solver's likeliest config within the workspace limit, best first. Nothing is timed.

    A call seldom takes more than the first, so the solvers that stand no chance are only scored on demand.
    """
    solvers = {solver.name: solver for solver in registry.select(settings.only_solver)}
    stores = _or_usual(stores, settings)
    first = None if unsafe else _siblings_winner(problem, device, stores)
    if first and first.solver in solvers and first.fits(settings):
        yield first
        del solvers[first.solver]
    neighbours = nearest(problem, device, stores, NEIGHBOURS, settings)

    @cache
    def applies(name: str) -> bool:
        return name in solvers and bool(solvers[name].is_applicable(problem, device))

    # The records that beat a solver may be ones that the limit or a failed trial rules out here.
    beaten = set() if unsafe or settings.workspace_limit is not None else _beaten(neighbours, applies)
    for is_beaten in (False, True):
        group = [solvers[name] for name in solvers if (name in beaten) == is_beaten and applies(name)]
        yield from _ranked(problem, device, settings, unsafe, group, neighbours)


def _ranked(
    problem: Problem,
    device: Device,
    settings: Settings,
    unsafe: Collection[tuple[object, ...]],
    solvers: Sequence[Solver],
    neighbours: Neighbours,
) -> list[Solution]:
    estimator = Estimator(problem, device, solvers, neighbours)

    def solution(candidate: Estimate) -> Solution:
        return Solution(candidate.solver.name, candidate.config, None, "predicted", problem, device)

    def is_allowed(candidate: Estimate) -> bool:
        identity = (candidate.solver.name, candidate.solver.version, *sorted(candidate.config.items()))
        return identity not in unsafe and solution(candidate).fits(settings)

    def default(solver: Solver) -> list[Estimate]:
        first = estimator.default(solver)
        allowed = first if is_allowed(first) else next(filter(is_allowed, estimator.every(solver)), None)
        return [allowed] if allowed else []

    borrowed = {
        solver.name: [*islice(filter(is_allowed, estimator.borrowed(solver)), MAX_BORROWED)]
        for solver in solvers
    }
    candidates = [*chain.from_iterable(borrowed.values())]
    needs_defaults = not _is_good_enough(problem, device, candidates, neighbours)
    for solver in solvers:
        candidates += default(solver) if needs_defaults or not borrowed[solver.name] else []
    if not candidates:
        return []
    favourite = min(candidates, key=_time_us)
    if not (borrowed[favourite.solver.name] and _is_close(neighbours, ALIKE_DISTANCE)):
        adapted = estimator.adapted(favourite, is_allowed)
        candidates += [adapted] if adapted is not favourite else []
    candidates.sort(key=_time_us)
    solutions = cheapest_launch_first([*map(solution, candidates)], [*map(_time_us, candidates)])
    rivals = solutions[: sum(c.time_us <= COMPILED_MARGIN * candidates[0].time_us for c in candidates)]
    compiled = (rival for rival in rivals if len(rivals) == 1 or rival.is_compiled(settings))
    by_solver: dict[str, Solution] = {}
    for ranked in (next(compiled, rivals[0]), *solutions):
        by_solver.setdefault(ranked.solver, ranked)
    return list(by_solver.values())
