"""Smoothing and sampling of a scalar Gaussian autoregression, or of its running sum, in O(T).

    x_t = decay x_{t-1} + w_t,    w_t ~ N(0, W_t),    level_t = level_{t-1} + x_t.

Period t has the likelihood factor exp(shift z - precision z^2 / 2), where z is x_t at order 1 and
level_t at order 2. A backward information filter accumulates the factors of later periods, so the
forward pass subtracts no variances. Unlike a Cholesky factor of the banded precision matrix, this
stays exact as W goes to 0. Axes after the first hold independent chains. On an accelerator, each
pass is an associative scan.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from vbjax.backend.control_flow import blocked_scan
from vbjax.backend.devices import choose_by_device
from vbjax.statespace import parallel_chain
from vbjax.statespace.parallel_chain import Factor, Transition, stack_matrix
from vbjax.statespace.recurrence import shift_backward, shift_forward
from vbjax.typing import Array

ChainPaths = Float[Array, "time *chain"]


class GaussianChain(NamedTuple):
    """The model above. Before the first period, x and the level are N(0, `initial_variance`)."""

    precision: ChainPaths
    shift: ChainPaths
    state_variance: ChainPaths
    decay: Array | float
    initial_variance: Array | float


class SmoothedChain(NamedTuple):
    """The posterior moments of z and of the innovations w.

    Attributes
    ----------
    mean, variance
        The moments of z.
    innovation_score, innovation_information
        Durbin and Koopman's r and N: w has the mean W r and the variance W - W^2 N.
    """

    mean: ChainPaths
    variance: ChainPaths
    innovation_score: ChainPaths
    innovation_information: ChainPaths


class _StateMoments(NamedTuple):
    """The moments of the state (level, x)."""

    level_mean: Array
    x_mean: Array
    level_variance: Array
    covariance: Array
    x_variance: Array


class _BackwardMessage(NamedTuple):
    """The likelihood of later periods, as a Gaussian factor on (level, x) in information form."""

    level_precision: Array
    cross_precision: Array
    x_precision: Array
    level_shift: Array
    x_shift: Array


class _Conditionals(NamedTuple):
    """The posterior of each x_t, given the state in period t - 1.

    It is normal, with the variance `variance` = `variance_ratio` W_t and the mean
    `variance_ratio` `decay` x_{t-1} + `variance` (`x_shift` - `cross_precision` level_{t-1}).
    """

    cross_precision: Array
    x_precision: Array
    x_shift: Array
    variance_ratio: Array
    variance: Array
    decay: Array

    def compute_coefficients(self) -> tuple[Array, Array, Array]:
        """Return the intercept of the mean, and its slopes on level_{t-1} and x_{t-1}."""
        intercept = self.variance * self.x_shift
        level_slope = -self.variance * self.cross_precision
        x_slope = self.variance_ratio * self.decay
        return intercept, level_slope, x_slope

    def compute_score(self, previous_level: Array, previous_x: Array) -> Array:
        """Return the conditional mean of w_t, divided by its prior variance."""
        return self.variance_ratio * (
            self.x_shift
            - self.cross_precision * previous_level
            - self.x_precision * self.decay * previous_x
        )


def _build_transitions(
    intercept: Array, level_slope: Array, x_slope: Array, variance: Array
) -> Transition:
    """Return the transitions of (level, x), given x_t's regression on the previous state."""
    return Transition(
        slope=stack_matrix((1 + level_slope, x_slope), (level_slope, x_slope)),
        mean=stack_matrix((intercept,), (intercept,)),
        covariance=stack_matrix((variance, variance), (variance, variance)),
    )


def _accumulate_messages(chain: GaussianChain, decay: ChainPaths, order: int) -> _BackwardMessage:
    """Return each period's message in parallel, with that period's own factor included."""
    zeros = jnp.zeros_like(decay)
    on_level = (chain.precision, chain.shift) if order == 2 else (zeros, zeros)
    on_x = (zeros, zeros) if order == 2 else (chain.precision, chain.shift)
    factors = Factor(
        stack_matrix((on_level[0], zeros), (zeros, on_x[0])), stack_matrix(on_level[1:], on_x[1:])
    )
    transitions = _build_transitions(
        zeros, zeros, *map(shift_backward, (decay, chain.state_variance))
    )
    J, shift = parallel_chain.accumulate_factors(factors, transitions)
    return _BackwardMessage(
        J[..., 0, 0], J[..., 0, 1], J[..., 1, 1], shift[..., 0, 0], shift[..., 1, 0]
    )


def _propagate_in_parallel(initial: _StateMoments, *regression: Array) -> _StateMoments:
    """Return each period's moments in parallel. `regression` is as in `_build_transitions`."""
    level_mean, x_mean, level_variance, covariance, x_variance = (value[None] for value in initial)
    start = Transition(
        slope=jnp.zeros((*level_mean.shape, 2, 2), level_mean.dtype),
        mean=stack_matrix((level_mean,), (x_mean,)),
        covariance=stack_matrix((level_variance, covariance), (covariance, x_variance)),
    )
    transitions = jax.tree.map(
        lambda *parts: jnp.concatenate(parts), start, _build_transitions(*regression)
    )
    _, mean, P = (values[1:] for values in parallel_chain.accumulate_transitions(transitions))
    return _StateMoments(mean[..., 0, 0], mean[..., 1, 0], P[..., 0, 0], P[..., 0, 1], P[..., 1, 1])


def _is_parallel() -> bool:
    return choose_by_device(cpu=False, accelerator=True)


def _filter_backward(chain: GaussianChain, order: int) -> tuple[_Conditionals, _BackwardMessage]:
    """Return the conditionals of every period, and the message to the initial state."""

    def step(
        message: _BackwardMessage, inputs: tuple[Array, ...]
    ) -> tuple[_BackwardMessage, Array]:
        level_precision, cross_precision, x_precision, level_shift, x_shift = message
        factor_precision, factor_shift, W, decay = inputs
        if order == 2:
            level_precision = level_precision + factor_precision
            level_shift = level_shift + factor_shift
            # Substitute level_t = level_{t-1} + x_t.
            x_precision = level_precision + 2 * cross_precision + x_precision
            cross_precision = level_precision + cross_precision
            x_shift = level_shift + x_shift
        else:
            x_precision = x_precision + factor_precision
            x_shift = x_shift + factor_shift
        # Integrate out w_t.
        variance_ratio = 1 / (1 + W * x_precision)
        x_slope = decay * variance_ratio
        level_gain = cross_precision * W * variance_ratio
        previous = _BackwardMessage(
            level_precision=level_precision - level_gain * cross_precision,
            cross_precision=x_slope * cross_precision,
            x_precision=decay * x_slope * x_precision,
            level_shift=level_shift - level_gain * x_shift,
            x_shift=x_slope * x_shift,
        )
        return previous, jnp.stack([cross_precision, x_precision, x_shift])

    zeros = jnp.zeros_like(chain.shift[0])
    decay = jnp.broadcast_to(jnp.asarray(chain.decay, chain.shift.dtype), chain.shift.shape)
    if _is_parallel():
        no_factor = jnp.zeros_like(decay)
        messages, outputs = jax.vmap(step)(
            _accumulate_messages(chain, decay, order),
            (no_factor, no_factor, chain.state_variance, decay),
        )
        message = _BackwardMessage(*(values[0] for values in messages))
    else:
        message, outputs = blocked_scan(
            step,
            _BackwardMessage(zeros, zeros, zeros, zeros, zeros),
            (chain.precision, chain.shift, chain.state_variance, decay),
            reverse=True,
        )
    cross_precision, x_precision, x_shift = jnp.moveaxis(outputs, 1, 0)
    variance_ratio = 1 / (1 + chain.state_variance * x_precision)
    variance = chain.state_variance * variance_ratio
    conditionals = _Conditionals(
        cross_precision, x_precision, x_shift, variance_ratio, variance, decay
    )
    return conditionals, message


def _update_initial_state(
    chain: GaussianChain, message: _BackwardMessage
) -> tuple[_StateMoments, Array]:
    """Return the posterior of the initial state, and the log prior expectation of `message`."""
    level_precision, cross_precision, x_precision, level_shift, x_shift = message
    level_precision = level_precision + 1 / chain.initial_variance
    x_precision = x_precision + 1 / chain.initial_variance
    determinant = level_precision * x_precision - cross_precision**2
    posterior = _StateMoments(
        level_mean=(x_precision * level_shift - cross_precision * x_shift) / determinant,
        x_mean=(level_precision * x_shift - cross_precision * level_shift) / determinant,
        level_variance=x_precision / determinant,
        covariance=-cross_precision / determinant,
        x_variance=level_precision / determinant,
    )
    quadratic_form = posterior.level_mean * level_shift + posterior.x_mean * x_shift
    return posterior, (quadratic_form - jnp.log(determinant * chain.initial_variance**2)) / 2


def compute_log_normalizer(chain: GaussianChain, order: int) -> Float[Array, "*chain"]:
    """Return the log of the prior expectation of the product of the factors."""
    conditionals, message = _filter_backward(chain, order)
    _, initial_term = _update_initial_state(chain, message)
    quadratic_forms = conditionals.variance * conditionals.x_shift**2
    return initial_term + (quadratic_forms + jnp.log(conditionals.variance_ratio)).sum(axis=0) / 2


def smooth_chain(chain: GaussianChain, order: int) -> SmoothedChain:
    """Return the posterior moments of `chain`."""
    conditionals, message = _filter_backward(chain, order)
    initial, _ = _update_initial_state(chain, message)

    def step(previous: _StateMoments, inputs: tuple[Array, ...]) -> tuple[_StateMoments, Array]:
        intercept, level_slope, x_slope, conditional_variance = inputs
        x_mean = intercept + level_slope * previous.level_mean + x_slope * previous.x_mean
        # The covariances of x_t with level_{t-1} and with x_{t-1}.
        level_covariance = level_slope * previous.level_variance + x_slope * previous.covariance
        lag_covariance = level_slope * previous.covariance + x_slope * previous.x_variance
        x_variance = (
            level_slope * level_covariance + x_slope * lag_covariance + conditional_variance
        )
        covariance = level_covariance + x_variance
        current = _StateMoments(
            level_mean=previous.level_mean + x_mean,
            x_mean=x_mean,
            level_variance=previous.level_variance + level_covariance + covariance,
            covariance=covariance,
            x_variance=x_variance,
        )
        return current, jnp.stack(current)

    inputs = (*conditionals.compute_coefficients(), conditionals.variance)
    if _is_parallel():
        current = _propagate_in_parallel(initial, *inputs)
    else:
        _, outputs = blocked_scan(step, initial, inputs)
        current = _StateMoments(*jnp.moveaxis(outputs, 1, 0))
    previous = _StateMoments(*map(shift_forward, current, initial))

    # The variance of the conditional score, which is linear in the previous state.
    level_weight = conditionals.variance_ratio * conditionals.cross_precision
    conditional_information = conditionals.variance_ratio * conditionals.x_precision
    x_weight = conditional_information * conditionals.decay
    score_variance = (
        level_weight**2 * previous.level_variance
        + 2 * level_weight * x_weight * previous.covariance
        + x_weight**2 * previous.x_variance
    )
    return SmoothedChain(
        current.level_mean if order == 2 else current.x_mean,
        jnp.maximum(current.level_variance if order == 2 else current.x_variance, 0),
        conditionals.compute_score(previous.level_mean, previous.x_mean),
        conditional_information - score_variance,
    )


def sample_chain(chain: GaussianChain, order: int, normals: Array) -> tuple[ChainPaths, ChainPaths]:
    """Return a posterior draw of z and its innovations w, from T + 2 standard `normals`.

    Differencing z would lose w to rounding where W is tiny.
    """
    conditionals, message = _filter_backward(chain, order)
    initial, _ = _update_initial_state(chain, message)

    x_deviation = jnp.sqrt(initial.x_variance) * normals[0]
    slope = initial.covariance / initial.x_variance
    residual_sd = jnp.sqrt(jnp.maximum(initial.level_variance - slope * initial.covariance, 0))
    initial_level = initial.level_mean + slope * x_deviation + residual_sd * normals[1]
    initial_x = initial.x_mean + x_deviation

    def step(
        previous: tuple[Array, Array], inputs: tuple[Array, ...]
    ) -> tuple[tuple[Array, Array], Array]:
        previous_level, previous_x = previous
        offset, level_slope, x_slope = inputs
        x = offset + level_slope * previous_level + x_slope * previous_x
        level = previous_level + x
        return (level, x), jnp.stack([level, x])

    shocks = jnp.sqrt(conditionals.variance) * normals[2:]
    intercept, level_slope, x_slope = conditionals.compute_coefficients()
    inputs = (intercept + shocks, level_slope, x_slope)
    if _is_parallel():
        start = initial._replace(level_mean=initial_level, x_mean=initial_x)
        level, x, *_ = _propagate_in_parallel(start, *inputs, conditionals.variance)
    else:
        _, outputs = blocked_scan(step, (initial_level, initial_x), inputs)
        level, x = jnp.moveaxis(outputs, 1, 0)
    score = conditionals.compute_score(
        shift_forward(level, initial_level), shift_forward(x, initial_x)
    )
    return level if order == 2 else x, chain.state_variance * score + shocks
