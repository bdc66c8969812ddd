"""The updates of Koop and Korobilis (2023), as the authors' code implements them.

Each coefficient has two priors at once: a random walk with variance w, and a spike-and-slab prior
with precision l. They combine into b_t = F b_{t-1} + N(0, W), with F = 1 / (1 + l w) and W = F w.
The updates do not maximise an ELBO.
"""

import math

import jax.numpy as jnp
from jax import lax

from vbjax.backend.namespace import get_namespace, get_special_namespace
from vbjax.models.regression.data import TermMask
from vbjax.statespace.recurrence import solve_recurrence
from vbjax.typing import Paths, PeriodMask, Scalar, Series

# The authors count a predictor as included when its probability rounds to 1 in float64.
MIN_INCLUDED_LOG_ODDS = 53 * math.log(2)
INITIAL_GAMMA_PARAMETER = 0.01  # the shape and the rate of the noise precision's initial prior
RESIDUAL_FLOOR = 0.0015  # the multiple of y^2 that is added to each squared error
MIN_RATE_INCREMENT = 1e-10
STEP_SIZE_GROWTH = 1.1
# The sign of a smaller change is rounding error, which would let the units affect the iterates.
MIN_TRANSITION_CHANGE = 1e-7


def update_selection(
    mean: Paths,
    prior_inclusion: Series,
    slab_shape: Scalar,
    slab_rate: Scalar,
    spike_ratio: Scalar,
) -> tuple[Paths, Paths]:
    """Return the log odds of inclusion, and the precision l that shrinks each coefficient."""
    xp = get_namespace(mean)
    slab_variance = (slab_rate + mean**2 / 2) / (slab_shape + 0.5)
    log_odds_at_zero = xp.log(prior_inclusion / (1 - prior_inclusion)) + xp.log(spike_ratio) / 2
    log_odds = log_odds_at_zero[:, None] + mean**2 / (2 * slab_variance) * (1 / spike_ratio - 1)
    inclusion = get_special_namespace(mean).expit(log_odds)
    prior_variance = slab_variance * ((1 - inclusion) ** 2 * spike_ratio + inclusion**2)
    return log_odds, 1 / prior_variance


def update_prior_inclusion(log_odds: Paths, terms: TermMask) -> Series:
    """Return pi_t, the prior probability of inclusion in each period."""
    is_included = (log_odds > MIN_INCLUDED_LOG_ODDS) & terms[None]
    included_count = is_included.sum(axis=1, dtype=log_odds.dtype)
    return (1 + included_count) / (2 + terms.sum(dtype=log_odds.dtype))


def update_state_variance(
    second_moment: Paths,
    lagged_second_moment: Paths,
    transition: Paths,
    shape: Scalar,
    rate: Scalar,
) -> Paths:
    """Return the random-walk variance w, given the second moments of b_t and b_{t-1}."""
    xp = get_namespace(second_moment)
    squared_step = second_moment + lagged_second_moment * (1 - 2 * transition)
    return (rate + xp.maximum(MIN_RATE_INCREMENT, squared_step / 2)) / (shape + 0.5)


def update_noise_variance(
    y: Series, squared_error: Series, observed: PeriodMask, discount: Scalar
) -> tuple[Series, Series]:
    """Return the noise variance s_t by variance discounting, and the variance of its logarithm.

    Periods that are not `observed` are skipped.
    """
    xp = get_namespace(y, squared_error)
    is_first = observed & (xp.cumsum(observed) == 1)
    decay = xp.where(observed, discount, 1)
    forward_decay = xp.where(is_first, 1, decay)
    increments = xp.column_stack([xp.ones_like(y), squared_error + RESIDUAL_FLOOR * y**2]) / 2
    shape, rate = solve_recurrence(
        xp.column_stack([forward_decay, forward_decay]),
        xp.where(observed[:, None], increments, 0),
        INITIAL_GAMMA_PARAMETER,
    ).T
    # Backwards in time, the precision is `discount` times the next one plus an independent gamma.
    filtered_moments = xp.column_stack([shape / rate, shape / rate**2])
    precision_mean, precision_variance = solve_recurrence(
        xp.column_stack([decay, decay**2]),
        (1 - decay)[:, None] * filtered_moments,
        filtered_moments[-1],
        reverse=True,
    ).T
    return 1 / precision_mean, xp.log1p(precision_variance / precision_mean**2)


def damp_transition(current: Paths, updated: Paths, signed_step_size: Paths) -> tuple[Paths, Paths]:
    """Move each transition from `current` towards `updated`, and adapt its step size.

    Where a coefficient switches off, raising F_t lowers its mean, which lowers F_t, so the
    published iteration can oscillate indefinitely. The step size halves when the direction
    reverses, and otherwise grows back to 1. Fixed points are unchanged. The sign of
    `signed_step_size` is the direction of the last change.
    """
    change = lax.stop_gradient(updated - current)
    step_size = jnp.abs(lax.stop_gradient(signed_step_size))
    is_reversal = change * signed_step_size < 0
    step_size = jnp.where(is_reversal, step_size / 2, jnp.minimum(STEP_SIZE_GROWTH * step_size, 1))
    has_changed = jnp.abs(change) > MIN_TRANSITION_CHANGE
    signed_step_size = jnp.where(has_changed, jnp.sign(change) * step_size, signed_step_size)
    signed_step_size = lax.stop_gradient(signed_step_size)
    return current + jnp.abs(signed_step_size) * (updated - current), signed_step_size
