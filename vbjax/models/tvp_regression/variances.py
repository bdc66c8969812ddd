"""The variance parameters of `TVPRegression`: their priors and their fixed-point updates.

Variances are stored as logarithms. A `log_ratio` is the log of a variance divided by its prior
mean or, for the slab, by its prior median. Each log prior is that of the log variance, minus its
maximum.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.special import expit

from vbjax.backend.namespace import get_namespace
from vbjax.models.regression.data import TermMask
from vbjax.models.tvp_regression.problem import TVPProblem
from vbjax.typing import Array, Scalar, Series, TermVector

INTERCEPT_SLAB_VARIANCE = 4.0
# The shapes of the variances' gamma priors. A larger shape puts less mass near zero.
STATE_SHAPE = 1.5
POOLED_STATE_SHAPE = 2.5
SPIKE_SHAPE = 0.1
VOLATILITY_SHAPE = 1.0


class LogVariances(NamedTuple):
    """The logarithms of the variances that define the linear Gaussian system.

    `pooled_state` is the prior mean that the slopes' state variances share.
    """

    noise: Series
    state: TermVector
    pooled_state: Scalar
    slab: Scalar
    spike: Scalar


def compute_gamma_log_prior(log_ratio: Array, shape: float) -> Array:
    """Return the log prior of a variance that has a gamma distribution."""
    return shape * (log_ratio - get_namespace(log_ratio).expm1(log_ratio))


def compute_slab_log_prior(log_ratio: Scalar) -> Scalar:
    """Return the log prior of the slab variance, whose square root is half-Cauchy.

    The coefficients of correlated predictors need these heavy tails.
    """
    return log_ratio / 2 - jnp.logaddexp(0, log_ratio) + math.log(2)


def compute_gamma_update(
    sum_of_squares: Array, effective_df: Array, log_ratio: Array, shape: float
) -> Array:
    """Return MacKay's fixed-point increment to a log variance that has a gamma prior.

    `sum_of_squares` sums the squared posterior means of the innovations that have this variance,
    divided by the variance. `effective_df` is the expectation of that sum under the prior.
    """
    return jnp.log((sum_of_squares + 2 * shape) / (effective_df + 2 * shape * jnp.exp(log_ratio)))


def compute_slab_update(sum_of_squares: Scalar, effective_df: Scalar, log_ratio: Scalar) -> Scalar:
    """Return the increment of `compute_gamma_update` under the slab's half-Cauchy prior."""
    return jnp.log((sum_of_squares + 1) / (effective_df + 2 * expit(log_ratio)))


def get_log_state_prior_means(problem: TVPProblem, log_variances: LogVariances) -> TermVector:
    """Return the log prior mean of each state variance. The intercept's is not pooled."""
    xp = get_namespace(log_variances)
    intercept_mean = xp.log(problem.state_variance)
    return xp.where(problem.is_intercept, intercept_mean, log_variances.pooled_state)


def get_state_variances(problem: TVPProblem, log_state_variances: TermVector) -> TermVector:
    """Return the state variances, with the known ones in place of their estimates."""
    xp = get_namespace(log_state_variances)
    estimates = xp.exp(log_state_variances)
    known = problem.data.known_state_variance
    return estimates if known is None else xp.where(known < 0, estimates, known)


def get_slab_variances(problem: TVPProblem, log_variances: LogVariances) -> TermVector:
    """Return the prior variance of each coefficient at the start of a spell."""
    xp = get_namespace(log_variances)
    return xp.where(problem.is_intercept, INTERCEPT_SLAB_VARIANCE, xp.exp(log_variances.slab))


def compute_variance_log_prior(
    problem: TVPProblem, is_selected: TermMask, log_variances: LogVariances
) -> Scalar:
    """Return the joint log prior of the state, pooled, slab and spike variances."""
    state_ratios = log_variances.state - get_log_state_prior_means(problem, log_variances)
    pooled_ratio = log_variances.pooled_state - jnp.log(problem.state_variance)
    slab_ratio = log_variances.slab - jnp.log(problem.slab_variance)
    spike_ratio = log_variances.spike - jnp.log(problem.spike_variance)
    state_log_priors = compute_gamma_log_prior(state_ratios, STATE_SHAPE)
    return (
        jnp.where(is_selected & problem.estimates_state_variance, state_log_priors, 0).sum()
        + compute_gamma_log_prior(pooled_ratio, POOLED_STATE_SHAPE)
        + compute_slab_log_prior(slab_ratio)
        + compute_gamma_log_prior(spike_ratio, SPIKE_SHAPE)
    )
