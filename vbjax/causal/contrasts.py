"""Averages of the treated cells' effects, with their intervals, from a concrete distribution."""

from typing import NamedTuple, cast, final

import numpy as np
from jaxtyping import Float, Int

from vbjax.causal.predictive import CounterfactualDistribution
from vbjax.posterior import student_t
from vbjax.typing import Array

Cells = Float[np.ndarray, "treated time"]
GroupPaths = Float[np.ndarray, "treated group path"]


class Effects(NamedTuple):
    """Observed outcomes, and the distribution of each one's counterfactual.

    Attributes
    ----------
    counterfactual, standard_error
        The mean and the standard deviation of the counterfactual.
    df, scale_to_sd_ratio
        As in `CounterfactualDistribution`.
    is_log
        Whether the counterfactual's logarithm is Student t, and not the counterfactual itself. For
        an average, that is the approximation of Fenton (1960).
    """

    observed: np.ndarray
    counterfactual: np.ndarray
    standard_error: np.ndarray
    df: float
    scale_to_sd_ratio: float
    is_log: bool

    @property
    def mean(self) -> np.ndarray:
        """The estimated effects."""
        return self.observed - self.counterfactual

    @property
    def log_sd(self) -> np.ndarray:
        """The standard deviation of the counterfactual's logarithm, given `is_log`."""
        return np.sqrt(np.log1p((self.standard_error / self.counterfactual) ** 2))

    @property
    def p_value(self) -> np.ndarray:
        """The two-sided p-value of no effect."""
        if self.is_log:
            score = np.log(self.observed / self.counterfactual) / self.log_sd + self.log_sd / 2
        else:
            score = self.mean / self.standard_error
        return self._compute_tail_probability(score)

    def compute_quantile(self, probability: float) -> float:
        """Return a quantile of the standardised error, in standard deviations."""
        quantile = student_t.compute_quantile(probability, np.asarray(self.df))
        return self.scale_to_sd_ratio * float(quantile)

    def compute_bounds(self, critical_value: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the effects' bounds at `critical_value` standard deviations."""
        deviations = critical_value * np.array([[1], [-1]])
        if self.is_log:
            bounds = self.counterfactual * np.exp(deviations * self.log_sd - self.log_sd**2 / 2)
        else:
            bounds = self.counterfactual + deviations * self.standard_error
        lower, upper = self.observed - bounds
        return lower, upper

    def compute_interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the effects' equal-tailed bounds."""
        return self.compute_bounds(self.compute_quantile((1 + level) / 2))

    def compute_detectable_effect(self, power: float, level: float) -> np.ndarray:
        """Return the positive effect whose interval lies above zero with probability `power`."""
        score = self.compute_quantile((1 + level) / 2) + self.compute_quantile(power)
        if self.is_log:
            return self.counterfactual * np.expm1(score * self.log_sd)
        return score * self.standard_error

    def compute_power(self, effect: np.ndarray, level: float) -> np.ndarray:
        """Return the probability that the interval excludes zero, if the effect is `effect`."""
        if self.is_log:
            score = np.log1p(effect / self.counterfactual) / self.log_sd
        else:
            score = effect / self.standard_error
        margins = self.compute_quantile((1 + level) / 2) + np.array([score, -score])
        tails = self._compute_tail_probability(margins) / 2
        return np.where(margins > 0, tails, 1 - tails).sum(axis=0)

    def _compute_tail_probability(self, score: np.ndarray) -> np.ndarray:
        statistic = score / self.scale_to_sd_ratio
        arguments = cast(tuple[Array, Array], (statistic, np.asarray(self.df)))
        return np.asarray(student_t.compute_two_sided_p_value(*arguments))


@final
class Contrasts:
    """Computes weighted sums of the effects in the treated units' cells.

    Given `is_log`, `distribution` is that of the outcomes' logarithms, and the effects are in
    levels. The counterfactual is then the lognormal's mean, so that totals are unbiased.

    Attributes
    ----------
    outcomes, counterfactuals
        As (treated, time). Any value that stands in a missing cell must get no weight.
    """

    def __init__(self, distribution: CounterfactualDistribution, is_log: bool) -> None:
        self._distribution, self._is_log = distribution, is_log
        self.outcomes = np.asarray(distribution.outcomes)
        self.counterfactuals = np.asarray(distribution.mean)
        self._error_scales = np.ones_like(self.outcomes)
        if is_log:
            variance = (distribution.errors**2).sum(axis=1) + distribution.min_sd**2
            self.outcomes = np.exp(self.outcomes)
            self.counterfactuals = np.exp(self.counterfactuals + variance / 2)
            self._error_scales = self.counterfactuals * np.sqrt(np.expm1(variance) / variance)

    def average(self, weights: Cells, groups: Int[np.ndarray, "*cell"] | int = 0) -> Effects:
        """Return the weighted mean in each of `groups`, which number the cells from zero."""
        observed, counterfactual, paths = self._sum_groups(weights, groups, normalizes=True)
        return self._build_effects(observed.sum(0), counterfactual.sum(0), self._pool_sd(paths))

    def average_by_unit(self, weights: Cells) -> Effects:
        """Return each unit's weighted mean."""
        shares = weights / weights.sum(axis=1, keepdims=True)
        observed, counterfactual, paths = self._sum_groups(shares, 0, normalizes=False)
        sd = np.linalg.norm(paths[:, 0], axis=1)
        return self._build_effects(observed[:, 0], counterfactual[:, 0], sd)

    def accumulate(self, weights: Cells) -> Effects:
        """Return the running weighted total, from the first period that has any weight."""
        periods = np.arange(weights.shape[1]) - weights.any(axis=0).argmax()
        sums = self._sum_groups(weights, periods, normalizes=False)
        observed, counterfactual, paths = (values.cumsum(axis=1) for values in sums)
        return self._build_effects(observed.sum(0), counterfactual.sum(0), self._pool_sd(paths))

    def compute_covariance(
        self, weights: Cells, groups: Int[np.ndarray, "*cell"]
    ) -> Float[np.ndarray, "group group"]:
        """Return the covariance of the errors of `average`."""
        _, _, paths = self._sum_groups(weights, groups, normalizes=True)
        correlated = np.tensordot(self._distribution.correlation, paths, 1)
        covariance = np.tensordot(paths, correlated, ([0, 2], [0, 2]))
        return covariance + self._distribution.min_sd**2 * np.eye(len(covariance))

    def _sum_groups(
        self, weights: Cells, groups: np.ndarray | int, normalizes: bool
    ) -> tuple[np.ndarray, np.ndarray, GroupPaths]:
        """Return each unit's sums of its outcomes, counterfactuals and error paths, by group."""
        group_count = int(np.max(groups)) + 1
        units, periods = np.nonzero(weights)
        cell_groups = np.broadcast_to(groups, weights.shape)[units, periods]
        cell_weights = weights[units, periods]
        if normalizes:
            cell_weights = cell_weights / np.bincount(cell_groups, cell_weights)[cell_groups]
        errors = self._distribution.errors[units, :, periods]
        values = np.column_stack(
            [
                self.outcomes[units, periods],
                self.counterfactuals[units, periods],
                errors * self._error_scales[units, periods, None],
            ]
        )
        sums = np.zeros((len(weights), group_count, values.shape[1]))
        np.add.at(sums, (units, cell_groups), cell_weights[:, None] * values)
        return sums[:, :, 0], sums[:, :, 1], sums[:, :, 2:]

    def _pool_sd(self, paths: GroupPaths) -> np.ndarray:
        return np.asarray(self._distribution.compute_total_sd(cast(Array, paths.mT)))

    def _build_effects(self, observed: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> Effects:
        distribution = self._distribution
        ratio = float(distribution.scale_to_sd_ratio)
        sd = np.maximum(sd, distribution.min_sd)
        return Effects(observed, mean, sd, float(distribution.df), ratio, self._is_log)
