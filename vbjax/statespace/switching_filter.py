"""Filters for independent scalar random walks b_t, with or without regime switching.

The likelihood factor of period t is exp(shift d - precision d^2 / 2), with d = b_t - centre. The
derivatives of a filter's log normalizer with respect to the factors are the posterior moments of d.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from vbjax.backend.control_flow import scan
from vbjax.backend.devices import choose_by_device
from vbjax.backend.namespace import get_namespace, is_eager
from vbjax.statespace.recurrence import shift_backward, shift_forward, solve_recurrence
from vbjax.typing import Array

WalkPaths = Float[Array, "time term"]
WalkVector = Float[Array, " term"]

LOG_ZERO = -1e30  # a finite log weight for an impossible event
MIXTURE_COMPONENT_COUNT = 16


class GaussianFactors(NamedTuple):
    """The likelihood factor of each period and walk."""

    centre: WalkPaths
    shift: WalkPaths
    precision: WalkPaths

    def evaluate_log(self, value: Array | float) -> Array:
        """Return the log of the factors at b_t = `value`."""
        deviation = value - self.centre
        return deviation * (self.shift - self.precision * deviation / 2)


class SwitchingPrior(NamedTuple):
    """The prior of a random walk that switches between off, where it is zero, and on.

    Attributes
    ----------
    on
        The log weight of being on in a period.
    start, stop, restart
        The log weights of the transitions into a period: from off to on, from on to off, and
        from on to a new initial value.
    state_variance
        The variance of an innovation.
    slab_variance
        The variance of the zero-mean normal value at a start or a restart.
    """

    on: WalkPaths
    start: WalkPaths
    stop: WalkPaths
    restart: WalkPaths
    state_variance: WalkPaths
    slab_variance: WalkVector


def _update_moments(factor: GaussianFactors, mean: Array, variance: Array) -> tuple[Array, Array]:
    """Return the mean and variance of a normal variable after it is multiplied by `factor`."""
    posterior_variance = variance / (1 + factor.precision * variance)
    score = factor.shift - factor.precision * (mean - factor.centre)
    return mean + posterior_variance * score, posterior_variance


def _update(factor: GaussianFactors, mean: Array, variance: Array) -> tuple[Array, Array, Array]:
    """Return the log expectation of `factor`, and the posterior mean and variance."""
    posterior_mean, posterior_variance = _update_moments(factor, mean, variance)
    score = factor.shift - factor.precision * (mean - factor.centre)
    log_precision_ratio = get_namespace(score).log(1 + factor.precision * variance)
    correction = (score**2 * posterior_variance - log_precision_ratio) / 2
    return factor.evaluate_log(mean) + correction, posterior_mean, posterior_variance


class SmoothedWalks(NamedTuple):
    """The posterior of walks without switching.

    An innovation with the prior variance W has the posterior mean W `innovation_score`, and the
    posterior variance W - W^2 `innovation_information`.
    """

    log_normalizer: WalkVector
    mean: WalkPaths
    variance: WalkPaths
    innovation_score: WalkPaths
    innovation_information: WalkPaths


def smooth_walks(
    factors: GaussianFactors, transition: WalkPaths, state_variance: WalkPaths
) -> SmoothedWalks:
    """Return the posterior of b_t = transition b_{t-1} + N(0, state_variance), with b_0 = 0."""
    xp = get_namespace(factors, transition, state_variance)
    predict = choose_by_device(cpu=predict_sequential, accelerator=predict_associative_scan)
    predict = predict_sequential if is_eager(xp) else predict
    predicted_mean, predicted_variance = predict(factors, transition, state_variance)
    log_expectations, mean, variance = _update(factors, predicted_mean, predicted_variance)

    # Durbin and Koopman's backward recursions for r_t and N_t, solved together.
    variance_ratio = 1 / (1 + factors.precision * predicted_variance)
    score = factors.shift - factors.precision * (predicted_mean - factors.centre)
    next_transition = shift_backward(transition)
    decay = next_transition * variance_ratio
    cumulants = solve_recurrence(
        xp.stack([decay, decay**2], axis=1),
        xp.stack([score, factors.precision], axis=1) * variance_ratio[:, None],
        0.0,
        reverse=True,
    )
    next_cumulants = shift_backward(cumulants)
    gain = next_transition * variance
    return SmoothedWalks(
        log_normalizer=log_expectations.sum(axis=0),
        mean=mean + gain * next_cumulants[:, 0],
        variance=xp.maximum(variance - gain**2 * next_cumulants[:, 1], 0),
        innovation_score=cumulants[:, 0],
        innovation_information=cumulants[:, 1],
    )


def predict_sequential(
    factors: GaussianFactors, transition: WalkPaths, state_variance: WalkPaths
) -> tuple[WalkPaths, WalkPaths]:
    """Return the mean and variance of each b_t given the earlier factors, by a Kalman filter."""

    def step(
        filtered: tuple[Array, Array], inputs: tuple[GaussianFactors, Array, Array]
    ) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        mean, variance = filtered
        factor, F, W = inputs
        predicted = (F * mean, F**2 * variance + W)
        return _update_moments(factor, *predicted), predicted

    xp = get_namespace(factors, transition, state_variance)
    zeros = xp.zeros_like(state_variance[0])
    _, predictions = scan(xp, step, (zeros, zeros), (factors, transition, state_variance))
    return predictions


class _Segment(NamedTuple):
    """Consecutive periods, as a function of the state b that precedes them.

    The state that follows them is N(`slope` b + `mean`, `variance`), and their likelihood is
    exp(`shift` b - `precision` b^2 / 2).
    """

    slope: Array
    mean: Array
    variance: Array
    shift: Array
    precision: Array


def _compose_segments(first: _Segment, second: _Segment) -> _Segment:
    variance_ratio = 1 / (1 + first.variance * second.precision)
    score = second.shift - second.precision * first.mean
    return _Segment(
        slope=second.slope * variance_ratio * first.slope,
        mean=second.slope * (first.mean + variance_ratio * first.variance * score) + second.mean,
        variance=second.slope**2 * variance_ratio * first.variance + second.variance,
        shift=first.shift + variance_ratio * first.slope * score,
        precision=first.precision + variance_ratio * first.slope**2 * second.precision,
    )


def predict_associative_scan(
    factors: GaussianFactors, transition: WalkPaths, state_variance: WalkPaths
) -> tuple[WalkPaths, WalkPaths]:
    """Return the result of `predict_sequential` in O(log T) parallel steps.

    The algorithm is that of Sarkka and Garcia-Fernandez (2021).
    """
    segments = _Segment(
        slope=transition,
        mean=jnp.zeros_like(state_variance),
        variance=state_variance,
        shift=shift_forward(factors.shift + factors.precision * factors.centre, 0.0),
        precision=shift_forward(factors.precision, 0.0),
    )
    prefixes = lax.associative_scan(_compose_segments, segments)
    return prefixes.mean, prefixes.variance


class _MixtureState(NamedTuple):
    """The filtering distribution of a switching walk, with unnormalized log weights.

    The walk has never been on, or is off after being on, or is in one of the Gaussian components.
    """

    never_on_log_weight: Array
    off_log_weight: Array
    log_weights: Array
    means: Array
    variances: Array


def compute_switching_log_normalizer(
    factors: GaussianFactors, prior: SwitchingPrior, reduce: Callable[..., Array]
) -> WalkVector:
    """Return the log normalizer over the regime paths that begin off and are on at least once.

    `reduce` is `logsumexp` to sum over the paths, or `max` to take the best one. The filter is a
    Gaussian mixture with a component for each possible start date, pruned to
    `MIXTURE_COMPONENT_COUNT`. A new component replaces the one with the lowest peak density, which
    is the closest to being dominated by another. The derivatives with respect to the log weights
    of `prior` are the posterior probabilities of each regime and transition.
    """
    component_indices = jnp.arange(MIXTURE_COMPONENT_COUNT)[:, None]
    slab_variance = prior.slab_variance

    def step(
        state: _MixtureState, inputs: tuple[GaussianFactors, tuple[Array, ...]]
    ) -> tuple[_MixtureState, None]:
        factor, (on, start, stop, restart, state_variance) = inputs
        on_log_weight = reduce(state.log_weights, axis=0)
        ways_to_start = [
            state.never_on_log_weight + start,
            state.off_log_weight + start,
            on_log_weight + restart,
        ]
        new_log_weight = reduce(jnp.stack(ways_to_start), axis=0)
        off_log_weight = reduce(jnp.stack([state.off_log_weight, on_log_weight + stop]), axis=0)

        log_peaks = state.log_weights - jnp.log(state.variances) / 2
        is_replaced = component_indices == jnp.argmin(log_peaks, axis=0)[None]
        is_replaced &= new_log_weight[None] > LOG_ZERO / 2
        log_weights = jnp.where(is_replaced, new_log_weight[None], state.log_weights)
        log_expectations, means, variances = _update(
            jax.tree.map(lambda values: values[None], factor),
            jnp.where(is_replaced, 0, state.means),
            jnp.where(is_replaced, slab_variance[None], state.variances + state_variance[None]),
        )
        log_factor_at_zero = factor.evaluate_log(0)
        next_state = _MixtureState(
            never_on_log_weight=state.never_on_log_weight + log_factor_at_zero,
            off_log_weight=off_log_weight + log_factor_at_zero,
            log_weights=log_weights + log_expectations + on[None],
            means=means,
            variances=variances,
        )
        return next_state, None

    shape = (MIXTURE_COMPONENT_COUNT, len(slab_variance))
    initial = _MixtureState(
        never_on_log_weight=jnp.zeros_like(slab_variance),
        off_log_weight=jnp.full_like(slab_variance, LOG_ZERO),
        log_weights=jnp.full(shape, LOG_ZERO, slab_variance.dtype),
        means=jnp.zeros(shape, slab_variance.dtype),
        variances=jnp.ones(shape, slab_variance.dtype),
    )
    period_prior = (prior.on, prior.start, prior.stop, prior.restart, prior.state_variance)
    final, _ = lax.scan(step, initial, (factors, period_prior))
    return reduce(jnp.vstack([final.off_log_weight[None], final.log_weights]), axis=0)


def compute_moments(
    factors: GaussianFactors, gradient: GaussianFactors
) -> tuple[WalkPaths, WalkPaths]:
    """Return the posterior mean and variance of b_t, from the `gradient` of a log normalizer."""
    variance = -2 * gradient.precision - gradient.shift**2
    return factors.centre + gradient.shift, jnp.maximum(variance, 0)
