"""Predicts a solver's untried configs from its costs and the times seen so far."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from solvers.solver import Config

# How wrong costs may be, as standard deviations of log(time / cost). They are a little wider than the
# likeliest values for the implicit GEMM's trials on an H100.
OFFSET = 0.4  # for the whole solver
SLOPE = 0.3  # for each unit of log(cost) behind the solver's favourite
SINGLE = 0.08  # for one parameter's value
JOINT = 0.1  # for combinations of values
NOISE = 0.03
OUTLIER = 0.6  # a config that spills or fails counts as no worse than this

TRUST = 0.7  # the share of a difference in log(cost) that is expected to be real
STEP_SIMILARITY = 0.5  # between neighbouring values of one parameter
JOINT_REACH = 2.5  # in parameters changed
PRIOR_TRIALS = 4  # how many trials the size of the prior's deviations is worth
PROSPECTS = 12
HOPE_DEVIATIONS = 3.0  # a config further than this from the best time is never tried


class Surrogate:
    """A Gaussian process over the valid configs, whose mean is the solver's own cost."""

    def __init__(
        self, parameters: Mapping[str, Sequence[int]], configs: Sequence[Config], costs_us: np.ndarray
    ) -> None:
        log_costs = np.log(np.maximum(costs_us, 1e-3))
        self._behind = log_costs - log_costs.min()
        self._log_costs = log_costs.min() + TRUST * self._behind
        self._places = []  # of each config's value among the values in use, for each parameter that varies
        for name, declared in parameters.items():
            values, inverse = np.unique([config[name] for config in configs], return_inverse=True)
            if len(values) > 1:
                ranks = np.argsort(np.argsort([declared.index(value) for value in values]))
                self._places.append(ranks[inverse])
        self._variance = OFFSET**2 + (SLOPE * self._behind) ** 2 + SINGLE**2 * len(self._places) + JOINT**2
        self._known: list[int] = []  # tried, or on their way
        self._rows = np.empty((0, len(configs)))  # their covariances with every config
        self._whitened = np.empty((0, len(configs)))  # the rows over their Cholesky factor
        self._times_us: dict[int, float] = {}  # by row
        self._mean = self._log_costs
        self._scale = 1.0  # of the deviations: above 1 where the costs prove worse than the prior expects

    def _covariances(self, index: int) -> np.ndarray:
        alike = np.zeros(len(self._behind))
        for places in self._places:
            alike += (STEP_SIMILARITY ** np.abs(np.arange(places.max() + 1) - places[index]))[places]
        return (
            OFFSET**2
            + SLOPE**2 * self._behind[index] * self._behind
            + SINGLE**2 * alike
            + JOINT**2 * np.exp(2 * (alike - len(self._places)) / JOINT_REACH)
        )

    def expect(self, index: int) -> None:
        """A config is on its way to being timed: it and its like stop looking unexplored."""
        row = self._covariances(index)
        deviation = math.sqrt(max(self._variance[index], 0) + NOISE**2)
        whitened = (row - self._whitened[:, index] @ self._whitened) / deviation
        self._known.append(index)
        self._rows, self._whitened = np.vstack([self._rows, row]), np.vstack([self._whitened, whitened])
        self._variance = self._variance - whitened**2

    def observe(self, index: int, time_us: float) -> None:
        """The time of a config that was expected. A failure's is infinite."""
        self._times_us[self._known.index(index)] = time_us
        rows = list(self._times_us)
        timed = [self._known[row] for row in rows]
        errors = np.log(list(self._times_us.values())) - self._log_costs[timed]
        finite = np.sort(errors[np.isfinite(errors)])
        if finite.size:
            clipped = np.minimum(errors, finite[(finite.size - 1) // 2] + OUTLIER)
            covariances = self._rows[np.ix_(rows, timed)] + NOISE**2 * np.eye(len(rows))
            weights = np.zeros(len(self._known))
            weights[rows] = np.linalg.solve(covariances, clipped)
            self._mean = self._log_costs + weights @ self._rows
            surprise = weights[rows] @ clipped
            self._scale = math.sqrt(max(1, (surprise + PRIOR_TRIALS) / (len(rows) + PRIOR_TRIALS)))

    def prospects(self, best_us: float, may_give_up: bool) -> list[tuple[float, int]]:
        """The most promising untried configs, each as its expected gain in log(time) and its index.

        With `may_give_up`, those with no hope of beating `best_us` are left out.
        """
        deviation = self._scale * np.sqrt(np.maximum(self._variance, 0) + NOISE**2)
        lead = (math.log(best_us) - self._mean) / deviation
        lead[self._known] = -np.inf
        # The softplus is close to the normal distribution's expected improvement, and needs no erf.
        gains = deviation * np.logaddexp(0, 1.8 * lead) / 1.8
        if may_give_up:
            gains[lead < -HOPE_DEVIATIONS] = 0
        leaders = np.argpartition(-gains, min(PROSPECTS, gains.size - 1))[:PROSPECTS]
        return [(float(gains[index]), int(index)) for index in leaders if gains[index]]
