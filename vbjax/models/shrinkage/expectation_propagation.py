"""The variational fit, by expectation propagation.

The paths are Gaussian, with one effective variance W for each innovation. Removing an innovation's
W leaves its Gaussian cavity factor, from which `grid_smoother` computes the new W. The parameters
mu and phi and the noise variance take scoring steps towards their modes.

Mean-field updates would ascend an ELBO, but they severely undersmooth a long smooth series.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from vbjax.backend.control_flow import map_by_device
from vbjax.backend.namespace import get_namespace
from vbjax.backend.programs import compile_with_cache
from vbjax.models.shrinkage.grid_smoother import update_term
from vbjax.models.shrinkage.prior import ShrinkageProblem, VarianceParameters
from vbjax.models.shrinkage.signal import DIFFUSE_VARIANCE, SignalMoments
from vbjax.statespace import markov_chain
from vbjax.typing import Array, Scalar, Series

MAX_STEP_SIZE = 0.5
MIN_STEP_SIZE = 0.02
FIXED_NOISE_SWEEPS = 8  # W locates the jumps before the noise variance is updated


class PropagationState(NamedTuple):
    """`parameters` holds log W as h. Each entry has a step size and its last undamped update."""

    parameters: VarianceParameters
    step_sizes: VarianceParameters
    last_update: VarianceParameters
    sweep_count: Scalar


class NoiseUpdate(NamedTuple):
    """Scoring steps in the noise parameters, and the posterior variance of the log variance."""

    log_noise_variance_step: Series
    log_volatility_variance_step: Scalar
    posterior_variance: Series


def initialize_state(problem: ShrinkageProblem) -> PropagationState:
    """Return the initial state."""
    xp = get_namespace(problem)
    start = problem.initialize_variances()
    return PropagationState(
        parameters=start,
        step_sizes=jax.tree.map(lambda values: xp.full_like(values, MAX_STEP_SIZE), start),
        last_update=jax.tree.map(xp.zeros_like, start),
        sweep_count=xp.zeros((), start.log_variance.dtype),
    )


def compute_noise_update(
    problem: ShrinkageProblem, parameters: VarianceParameters, moments: SignalMoments
) -> NoiseUpdate:
    """Return the undamped update of the noise parameters, given the paths' `moments`."""
    observed = problem.signal.observed
    log_noise_variance = parameters.log_noise_variance
    _, prior_rate = problem.noise_prior
    squares = (moments.residual**2 + 2 * prior_rate) * jnp.exp(-log_noise_variance)
    squares = jnp.where(observed, squares, 0)
    residual_df = jnp.where(observed, 1 - moments.leverage, 0)
    if problem.volatility_scale is None:
        return NoiseUpdate(
            jnp.full_like(squares, jnp.log(squares.sum() / residual_df.sum())),
            jnp.zeros_like(parameters.log_volatility_variance),
            jnp.full_like(squares, 2 / residual_df.sum()),
        )
    W = problem.compute_volatility_variances(parameters.log_volatility_variance)
    shift = (squares - residual_df + residual_df * log_noise_variance) / 2
    chain = markov_chain.GaussianChain(residual_df / 2, shift, W, 1.0, DIFFUSE_VARIANCE)
    mean, variance, score, information = markov_chain.smooth_chain(chain, 1)
    prior_term = jnp.exp(parameters.log_volatility_variance) / problem.volatility_scale**2
    volatility_step = jnp.log((W @ score**2 + 1) / (W @ information + prior_term))
    return NoiseUpdate(jnp.tanh(mean - log_noise_variance), volatility_step, variance)


@compile_with_cache()
def compute_final_moments(
    problem: ShrinkageProblem, parameters: VarianceParameters
) -> tuple[SignalMoments, NoiseUpdate]:
    """Return the posterior moments of the paths and of the noise, at `parameters`."""
    moments = problem.signal.compute_moments(*parameters.compute_variances())
    return moments, compute_noise_update(problem, parameters, moments)


def _compute_update(
    problem: ShrinkageProblem, parameters: VarianceParameters
) -> VarianceParameters:
    """Return the undamped change of every parameter."""
    W, noise_variance = parameters.compute_variances()
    moments = problem.signal.compute_moments(W, noise_variance)
    prior_location = problem.compute_prior_location(parameters.log_noise_variance)
    min_ratio = 1e3 * jnp.finfo(W.dtype).eps
    variance_ratio = jnp.maximum(1 - W * moments.innovation_information, min_ratio)
    cavity_precision = jnp.maximum(moments.innovation_information, 0) / variance_ratio
    cavity_shift = moments.innovation_score / variance_ratio
    mu_phi = jnp.stack([parameters.process_mean, parameters.persistence], axis=1)
    log_W, mu_phi_steps = map_by_device(
        lambda inputs: update_term(problem, prior_location, *inputs),
        (cavity_precision.T, cavity_shift.T, mu_phi),
    )
    noise_update = compute_noise_update(problem, parameters, moments)
    return VarianceParameters(
        log_variance=jnp.where(problem.period_mask[:, None], log_W.T - parameters.log_variance, 0),
        process_mean=mu_phi_steps[:, 0],
        persistence=mu_phi_steps[:, 1],
        log_noise_variance=noise_update.log_noise_variance_step,
        log_volatility_variance=noise_update.log_volatility_variance_step,
    )


def _adapt_step_size(step_size: Array, update: Array, last_update: Array) -> Array:
    """Increase `step_size` by a tenth, or up to halve it where the update changes sign."""
    reversal = -(update * last_update) / (last_update**2 + 1e-20)
    multiplier = 1.1 - 0.6 * jnp.clip(reversal, 0, 1)
    return jnp.clip(step_size * multiplier, MIN_STEP_SIZE, MAX_STEP_SIZE)


def _reduce_step_size(step_size: Array, update: Array, last_update: Array) -> Array:
    """Reduce `step_size` where the update changes sign."""
    return jnp.where(update * last_update < -1e-6, 0.6 * step_size, step_size)


def run_sweep(
    problem: ShrinkageProblem, state: PropagationState
) -> tuple[PropagationState, Scalar]:
    """Update every parameter in parallel. Return the new state and the size of the change.

    Parallel updates of neighbouring periods overshoot, so an entry that oscillates is damped.
    """
    dtype = state.sweep_count.dtype
    updates_noise = (state.sweep_count >= FIXED_NOISE_SWEEPS).astype(dtype)
    update = _compute_update(problem, state.parameters)
    update = update._replace(log_noise_variance=updates_noise * update.log_noise_variance)

    # The step sizes of mu and phi never grow: in a long series they would oscillate against W.
    reduced = jax.tree.map(_reduce_step_size, state.step_sizes, update, state.last_update)
    adapted = jax.tree.map(_adapt_step_size, state.step_sizes, update, state.last_update)
    step_sizes = adapted._replace(
        process_mean=reduced.process_mean, persistence=reduced.persistence
    )
    steps = jax.tree.map(jnp.multiply, step_sizes, update)
    parameters = jax.tree.map(jnp.add, state.parameters, steps)

    squares = (steps.log_variance**2).mean(
        axis=1, where=problem.term_mask[None]
    ) + update.log_noise_variance**2
    period_count = problem.period_mask.sum(dtype=dtype)
    rms_change = jnp.sqrt(jnp.where(problem.period_mask, squares, 0).sum() / period_count)
    change = rms_change / 100 + 1 - updates_noise  # at least 1 while the noise variance is fixed
    return PropagationState(parameters, step_sizes, update, state.sweep_count + 1), change


def apply_fixed_point_map(problem: ShrinkageProblem, state: PropagationState) -> PropagationState:
    """Take a differentiable step, in which entries that no sweep updates are constants."""
    constant = lax.stop_gradient(state)
    parameters = state.parameters
    if problem.persistence_shapes is None:
        parameters = parameters._replace(persistence=constant.parameters.persistence)
    if problem.volatility_scale is None:
        log_noise_variance = parameters.log_noise_variance
        parameters = parameters._replace(
            log_noise_variance=jnp.full_like(log_noise_variance, log_noise_variance[0]),
            log_volatility_variance=constant.parameters.log_volatility_variance,
        )
    parameters = jax.tree.map(
        lambda value, step_size, update: value + step_size / 2 * update,
        parameters,
        constant.step_sizes,
        _compute_update(problem, parameters),
    )
    return constant._replace(parameters=parameters)
