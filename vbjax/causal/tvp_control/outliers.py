"""Heavy-tailed shocks to a unit's idiosyncratic part.

An innovation is a mixture of a regular part and rare outliers. An outlier is a spike, which lasts
one period, or a jump in the level. A Gaussian-sum filter with one collapsed component (Harrison and
Stevens 1976) turns each outlier into extra noise and level variance, and a smoother then tells the
two apart.
"""

from typing import NamedTuple

from jaxtyping import Bool, Float

from vbjax.backend.control_flow import scan
from vbjax.backend.namespace import get_namespace
from vbjax.causal.tvp_control import filtering
from vbjax.causal.tvp_control.config import CONFIG
from vbjax.typing import Array, Panel, Scalar

# An outlier's odds grow as this power of the squared innovation, as against a t with 5 degrees.
ODDS_POWER = 3


class Outliers(NamedTuple):
    """The posterior of the outliers, in each unit's innovation standard deviations.

    Attributes
    ----------
    spikes, jumps
        The posterior means of the transient and of the persistent outliers.
    probability
        The probability that each innovation is outlying.
    level_variance
        The variance that outliers and missing outcomes add to each unit's last level.
    """

    spikes: Panel
    jumps: Panel
    probability: Panel
    level_variance: Float[Array, " unit"]


def _update_covariance(covariance: Array, gain: Array, variance: Float[Array, " batch"]) -> Array:
    """Return the state's covariance after an update by `gain`, which need not be optimal.

    `variance` is the variance of the innovation.
    """
    cross = covariance[:, 0] + covariance[:, 1] - gain * (variance[:, None] / 2)
    reduction = gain[:, :, None] * cross[:, None]
    return covariance - reduction - reduction.mT


def smooth_outliers(
    dynamics: filtering.Dynamics,
    residuals: Panel,
    observed: Bool[Array, "time unit"],
    persistence: Scalar,
) -> Outliers:
    """Return the outliers of standardised `residuals`. A fraction `persistence` are jumps."""
    xp = get_namespace(dynamics, residuals, observed)
    design, level = (
        vector.astype(residuals.dtype) for vector in (filtering.DESIGN, filtering.LEVEL)
    )
    is_first, is_later = filtering.split_training_rows(observed, residuals)
    jump_covariance = persistence * xp.outer(level, level)[None]

    def filter_row(carry: tuple[Array, Array], row: tuple[Array, ...]) -> tuple[tuple, tuple]:
        transition, added, noise_variance, residual, first_gain, is_later = row
        mean = carry[0] @ transition[0].T
        covariance = transition @ carry[1] @ transition.mT + added
        innovation = residual - mean @ design
        regular_variance = covariance @ design @ design + noise_variance
        odds = (innovation**2 / regular_variance / CONFIG.outlier_scale**2) ** ODDS_POWER
        probability = is_later * odds / (1 + odds)
        excess = probability * innovation**2
        covariance = covariance + excess[:, None, None] * jump_covariance
        variance = regular_variance + excess
        gain = covariance @ design * (is_later / variance)[:, None] + first_gain
        covariance = _update_covariance(covariance, gain, variance)
        scaled_innovation = is_later * innovation / variance
        carry = (mean + gain * innovation[:, None], covariance)
        return carry, (transition[0], gain, scaled_innovation, excess, probability)

    def smooth_row(later: Array, row: list[Array]) -> tuple[Array, tuple[Array, Array]]:
        transition, gain, scaled_innovation, excess = row
        noise_score = scaled_innovation - (gain * later).sum(axis=1)
        state_score = later + noise_score[:, None] * design[None]
        spike, jump = (1 - persistence) * noise_score, persistence * state_score[:, 1]
        return state_score @ transition, (excess * spike, excess * jump)

    zeros = xp.zeros((residuals.shape[1], 3), residuals.dtype)
    initial = (zeros, zeros[:, None] + dynamics.initial_covariance)
    rows = (*dynamics[:3], residuals, is_first[:, :, None] * level[None, None], is_later)
    (_, covariance), (*filtered, probability) = scan(xp, filter_row, initial, rows)
    _, (spikes, jumps) = scan(xp, smooth_row, zeros, filtered, reverse=True)
    return Outliers(spikes, jumps, probability, covariance[:, 1, 1])


def estimate_outliers(
    dynamics: filtering.Dynamics, residuals: Panel, observed: Bool[Array, "time unit"]
) -> Outliers:
    """Return the outliers, with the fraction of jumps learned from all units by one EM step."""
    xp = get_namespace(dynamics, residuals, observed)
    prior_count, prior_mean = CONFIG.jump_prior_count, CONFIG.jump_probability

    def step(persistence: Scalar, _: Array) -> tuple[Scalar, Outliers]:
        outliers = smooth_outliers(dynamics, residuals, observed, persistence)
        squares = outliers.jumps**2 + outliers.spikes**2 + xp.finfo(residuals.dtype).eps
        jump_count = (outliers.probability * outliers.jumps**2 / squares).sum()
        count = outliers.probability.sum()
        return (jump_count + prior_count * prior_mean) / (count + prior_count), outliers

    _, history = scan(xp, step, xp.asarray(prior_mean, residuals.dtype), xp.arange(2))
    return Outliers(*(values[-1] for values in history))
