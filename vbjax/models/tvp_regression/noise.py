"""q(h): the posterior of Student-t noise whose log squared scale h follows a random walk.

q(h) is Gaussian: the prior times one Gaussian factor for each period. The degrees of freedom nu
have a uniform prior on `DF_GRID`, and are marginalised together with the t's mixing variables.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from vbjax.backend.control_flow import tree_where
from vbjax.backend.namespace import get_namespace
from vbjax.models.tvp_regression.problem import TVPProblem
from vbjax.models.tvp_regression.variances import (
    VOLATILITY_SHAPE,
    compute_gamma_log_prior,
    compute_gamma_update,
)
from vbjax.statespace import switching_filter
from vbjax.typing import Array, Flag, Scalar, Series

DF_GRID = np.array([3.0, 4.5, 7.0, 12.0, 30.0, 1000.0])
INITIAL_LOG_SCALE_VARIANCE = 100.0  # the prior variance of h in the first period
NATURAL_GRADIENT_STEPS = 3
BACKTRACKING_DIVISOR = 3

_LOG_T_CONSTANTS = np.array(
    [math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - math.log(math.pi * df) / 2 for df in DF_GRID]
)


class VolatilityParameters(NamedTuple):
    """The Gaussian factors of q(h), as in `switching_filter`, and the log variance of its steps."""

    centre: Series
    shift: Series
    precision: Series
    log_step_variance: Scalar


class NoisePosterior(NamedTuple):
    """q(h) and its derived quantities, given the expected squared errors.

    Attributes
    ----------
    elbo
        The terms of the ELBO that involve the noise.
    mean, variance
        The moments of h.
    error_precision
        The expected precision of each error.
    variance_ratio, inverse_df
        The expectations of nu / (nu - 2) and of 1 / nu.
    updated_volatility
        The result of one undamped update of `volatility`.
    """

    volatility: VolatilityParameters
    elbo: Scalar
    mean: Series
    variance: Series
    error_precision: Series
    variance_ratio: Scalar
    inverse_df: Scalar
    updated_volatility: VolatilityParameters


def compute_df_log_joint(problem: TVPProblem, scaled_squares: Series) -> Float[Array, " df"]:
    """Return the log joint density of each value in `DF_GRID` and of unit-scale errors.

    `scaled_squares` holds the squared errors divided by exp(h).
    """
    df = jnp.asarray(DF_GRID, scaled_squares.dtype)[None]
    log_constants = jnp.asarray(_LOG_T_CONSTANTS, scaled_squares.dtype)[None]
    log_densities = log_constants - (df + 1) / 2 * jnp.log1p(scaled_squares[:, None] / df)
    log_likelihood = jnp.where(problem.data.observed[:, None], log_densities, 0).sum(axis=0)
    return problem.likelihood_power * log_likelihood - float(np.log(len(DF_GRID)))


def _evaluate_noise(
    problem: TVPProblem, volatility: VolatilityParameters, squared_errors: Series
) -> NoisePosterior:
    """Return the moments, the ELBO terms and the next update of q(h) at `volatility`."""
    data = problem.data
    step_variance = jnp.exp(volatility.log_step_variance)
    factors = switching_filter.GaussianFactors(
        volatility.centre[:, None], volatility.shift[:, None], volatility.precision[:, None]
    )

    later_variance = jnp.where(data.periods, step_variance, 0)
    variances = jnp.where(data.is_first_period, INITIAL_LOG_SCALE_VARIANCE, later_variance)[:, None]
    smoothed = switching_filter.smooth_walks(factors, jnp.ones_like(variances), variances)
    log_normalizer, mean, variance, score, information = (values[..., 0] for values in smoothed)
    expected_log_factors = (
        factors.evaluate_log(mean[:, None])[:, 0] - volatility.precision * variance / 2
    )
    kl_divergence = expected_log_factors.sum() - log_normalizer

    inverse_scale = jnp.exp(variance / 2 - mean)  # the expectation of exp(-h)
    scaled_squares = squared_errors * inverse_scale
    df_log_joint = compute_df_log_joint(problem, scaled_squares)
    df_probabilities = jax.nn.softmax(df_log_joint)
    df = jnp.asarray(DF_GRID, squared_errors.dtype)
    mixing_weights = (df[None] + 1) / (df[None] + scaled_squares[:, None])
    error_precision = inverse_scale * (mixing_weights @ df_probabilities)
    weights = jnp.where(data.observed, problem.likelihood_power, 0)
    log_ratio = volatility.log_step_variance - jnp.log(problem.volatility_step_variance)
    elbo = (
        jax.nn.logsumexp(df_log_joint)
        - weights @ mean / 2
        - kl_divergence
        + compute_gamma_log_prior(log_ratio, VOLATILITY_SHAPE)
    )

    statistics = jnp.where(data.is_later_period[None], jnp.stack([score**2, information]), 0)
    sum_of_squares, effective_df = step_variance * statistics.sum(axis=1)
    increment = compute_gamma_update(sum_of_squares, effective_df, log_ratio, VOLATILITY_SHAPE)
    curvature = weights * squared_errors * error_precision / 2
    return NoisePosterior(
        volatility=volatility,
        elbo=elbo,
        mean=mean,
        variance=variance,
        error_precision=error_precision,
        variance_ratio=df_probabilities @ (df / (df - 2)),
        inverse_df=df_probabilities @ (1 / df),
        updated_volatility=VolatilityParameters(
            mean, curvature - weights / 2, curvature, volatility.log_step_variance + increment
        ),
    )


def make_constant_volatility(
    problem: TVPProblem, level: Scalar, log_step_variance: Scalar
) -> VolatilityParameters:
    """Return factors that concentrate h near `level` in every period."""
    xp = get_namespace(problem)
    precision = xp.where(problem.data.observed, problem.likelihood_power / 2, 0)
    centre = xp.full_like(precision, level)
    return VolatilityParameters(centre, xp.zeros_like(precision), precision, log_step_variance)


def make_unevaluated_noise(volatility: VolatilityParameters) -> NoisePosterior:
    """Return a placeholder whose update is `volatility` itself, and whose ELBO any other beats."""
    xp = get_namespace(volatility)
    zero = xp.zeros_like(volatility.log_step_variance)
    zeros = xp.zeros_like(volatility.centre)
    return NoisePosterior(
        volatility=volatility,
        elbo=xp.full_like(zero, switching_filter.LOG_ZERO),
        mean=zeros,
        variance=zeros,
        error_precision=zeros,
        variance_ratio=zero,
        inverse_df=zero,
        updated_volatility=volatility,
    )


def _take_natural_gradient_step(
    current: VolatilityParameters, updated: VolatilityParameters, step_size: Scalar
) -> VolatilityParameters:
    """Interpolate the natural parameters, after expressing both about the same centre."""
    shift = current.shift - current.precision * (updated.centre - current.centre)
    recentred = current._replace(centre=updated.centre, shift=shift)
    return jax.tree.map(lambda old, new: old + step_size * (new - old), recentred, updated)


def _evaluate_known_noise(
    problem: TVPProblem, volatility: VolatilityParameters, squared_errors: Series, variance: Series
) -> NoisePosterior:
    """Return the degenerate posterior of Gaussian noise with a known `variance`."""
    deviances = jnp.log(2 * jnp.pi * variance) + squared_errors / variance
    deviance = jnp.where(problem.data.observed, deviances, 0).sum()
    return NoisePosterior(
        volatility=volatility,
        elbo=-problem.likelihood_power * deviance / 2,
        mean=jnp.log(variance),
        variance=jnp.zeros_like(variance),
        error_precision=1 / variance,
        variance_ratio=jnp.ones_like(problem.likelihood_power),
        inverse_df=jnp.zeros_like(problem.likelihood_power),
        updated_volatility=volatility,
    )


def update_noise(
    problem: TVPProblem,
    volatility: VolatilityParameters,
    squared_errors: Series,
    freeze_step_variance: Flag,
) -> NoisePosterior:
    """Increase the noise terms of the ELBO by natural-gradient steps with backtracking."""
    known_variance = problem.data.known_variance
    if known_variance is not None:
        return _evaluate_known_noise(problem, volatility, squared_errors, known_variance)

    def try_step(
        carry: tuple[NoisePosterior, Scalar], _: None
    ) -> tuple[tuple[NoisePosterior, Scalar], None]:
        best, step_size = carry
        log_step_variance = jnp.where(
            freeze_step_variance,
            volatility.log_step_variance,
            best.updated_volatility.log_step_variance,
        )
        updated = best.updated_volatility._replace(log_step_variance=log_step_variance)
        trial_volatility = _take_natural_gradient_step(best.volatility, updated, step_size)
        trial = _evaluate_noise(problem, trial_volatility, squared_errors)
        is_accepted = trial.elbo >= best.elbo - compute_rounding_tolerance(best.elbo)
        step_size = jnp.where(is_accepted, 1, step_size / BACKTRACKING_DIVISOR)
        return (tree_where(is_accepted, trial, best), step_size), None

    initial = (make_unevaluated_noise(volatility), jnp.ones_like(problem.likelihood_power))
    (noise, _), _ = lax.scan(try_step, initial, length=1 + NATURAL_GRADIENT_STEPS)
    return noise


def compute_rounding_tolerance(elbo: Scalar) -> Scalar:
    """Return the largest decrease from `elbo` that is attributed to rounding error."""
    return 100 * jnp.finfo(elbo.dtype).eps * (100 + jnp.abs(elbo))
