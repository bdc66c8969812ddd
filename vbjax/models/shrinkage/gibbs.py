"""The Polya-Gamma Gibbs sampler of Kowal, Matteson and Ruppert (2019). A sweep is O(T).

Given a Polya-Gamma precision, a Z error is Gaussian. Given its mixture component, so is the log of
a squared innovation minus h. Then h is a Gaussian Markov chain.

This adds one Metropolis move to the published sampler. It shifts h and mu together, with the paths
integrated out. Without it, their common level moves by only O(1 / sqrt(T)) in a sweep.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from vbjax.backend.control_flow import materialize_arrays, tree_where
from vbjax.backend.namespace import get_namespace
from vbjax.models.shrinkage import polya_gamma
from vbjax.models.shrinkage.prior import (
    MAX_LOG_VARIANCE,
    ShrinkageProblem,
    Values,
    VarianceParameters,
)
from vbjax.models.shrinkage.signal import DIFFUSE_VARIANCE
from vbjax.models.shrinkage.sweep_draws import MetropolisDraws, SweepDraws, draw_sweep
from vbjax.statespace import markov_chain
from vbjax.statespace.recurrence import shift_forward
from vbjax.typing import Array, Paths, Scalar, Series, TermVector

# Weights, means and variances, from Omori, Chib, Shephard and Nakajima (2007).
LOG_CHI_SQUARE_MIXTURE = (
    (0.00609, 1.92677, 0.11265),
    (0.04775, 1.34744, 0.17788),
    (0.13057, 0.73504, 0.26768),
    (0.20674, 0.02266, 0.40611),
    (0.22715, -0.85173, 0.62699),
    (0.18842, -1.97278, 0.98583),
    (0.12047, -3.46788, 1.57469),
    (0.05591, -5.55246, 2.54498),
    (0.01575, -8.68384, 4.16591),
    (0.00115, -14.65000, 7.33342),
)
QUANTIZATION_SCALE = 2.0**12
INITIAL_NOISE_OFFSET = 12.0  # of the log noise variance, in units of 1 / sqrt(observation count)
MAX_LOG_STEP_SCALE = 1.5
SHIFT_INTERVAL = 3  # in sweeps; a shift move factorises the system twice
FIXED_NOISE_SWEEPS = 60  # sampled from the first sweep, the noise variance would absorb the jumps


class GibbsState(NamedTuple):
    """The state of one chain."""

    parameters: VarianceParameters
    paths: Paths
    sweep_count: Scalar


def initialize_state(problem: ShrinkageProblem) -> GibbsState:
    """Start the noise variance a few standard errors low: from above, a chain converges slowly."""
    xp = get_namespace(problem)
    start = problem.initialize_variances()
    dtype = start.log_noise_variance.dtype
    offset = INITIAL_NOISE_OFFSET / xp.sqrt(problem.signal.observed.sum(dtype=dtype))
    parameters = start._replace(log_noise_variance=start.log_noise_variance - offset)
    return GibbsState(parameters, xp.zeros_like(start.log_variance), xp.zeros((), dtype))


def _sample_pseudo_observations(
    uniforms: Values, values: Values, log_variance: Values
) -> tuple[Values, Values]:
    """Draw mixture components. Return Gaussian observations of `log_variance`, and precisions."""
    log_squares = jnp.log(values**2 + jnp.finfo(values.dtype).tiny)
    error = jnp.clip(log_squares - log_variance, -40, 20)
    densities = [
        weight / variance**0.5 * jnp.exp(-((error - mean) ** 2) / (2 * variance))
        for weight, mean, variance in LOG_CHI_SQUARE_MIXTURE
    ]
    # Inverse-CDF sampling, unrolled over the components.
    remainder = uniforms * sum(densities)
    (_, first_mean, first_variance), *later_components = LOG_CHI_SQUARE_MIXTURE
    mean = jnp.full_like(values, first_mean)
    variance = jnp.full_like(values, first_variance)
    for density, (_, next_mean, next_variance) in zip(densities, later_components, strict=False):
        remainder -= density
        mean = jnp.where(remainder > 0, next_mean, mean)
        variance = jnp.where(remainder > 0, next_variance, variance)
    return materialize_arrays((log_variance + error - mean, 1 / variance))


def _accept_proposal(uniforms: Array, log_ratio: Array, proposal: Array, current: Array) -> Array:
    """Apply the Metropolis acceptance rule. A `log_ratio` of NaN rejects."""
    return jnp.where(jnp.log(uniforms) < log_ratio, proposal, current)


def _take_random_walk_step(
    draws: MetropolisDraws,
    log_density: Callable[[Array], Array],
    current: Array,
    dimension: Scalar | float = 1.0,
) -> Array:
    """Take a Metropolis step. Its scale is random, which suits any series length without tuning."""
    scale = jnp.exp(MAX_LOG_STEP_SCALE * (2 * draws.scale - 1)) / dimension**0.5
    proposal = current + scale * draws.step
    proposal_value, current_value = jax.lax.map(log_density, jnp.stack([proposal, current]))
    return _accept_proposal(draws.acceptance, proposal_value - current_value, proposal, current)


def _sample_shift(
    problem: ShrinkageProblem, parameters: VarianceParameters, draws: MetropolisDraws
) -> VarianceParameters:
    """Shift mu and h together, with the paths integrated out."""
    deviations = parameters.log_variance - problem.broadcast_means(parameters.process_mean)

    def shift_to(process_mean: Array) -> VarianceParameters:
        log_variance = deviations + problem.broadcast_means(process_mean)
        return parameters._replace(log_variance=log_variance, process_mean=process_mean)

    def compute_log_density(process_mean: Array) -> Array:
        log_prior = problem.compute_mean_log_prior(process_mean, parameters.log_noise_variance)
        variances = shift_to(process_mean).compute_variances()
        return log_prior + problem.signal.compute_log_likelihood(*variances)

    return shift_to(
        _take_random_walk_step(
            draws, compute_log_density, parameters.process_mean, problem.term_count
        )
    )


def _sample_slopes(
    outcome: Paths,
    predictor: Paths,
    precision: Paths,
    normals: TermVector,
    prior_precision: Array | float = 0,
) -> TermVector:
    """Draw each term's slope in a weighted regression, from the standard normal `normals`."""
    posterior_precision = prior_precision + (precision * predictor**2).sum(axis=0)
    mean = (precision * predictor * outcome).sum(axis=0) / posterior_precision
    return mean + normals * posterior_precision**-0.5


def _sample_process(
    problem: ShrinkageProblem, parameters: VarianceParameters, innovations: Paths, draws: SweepDraws
) -> VarianceParameters:
    """Draw h, then mu, then phi."""
    prior_location = problem.compute_prior_location(parameters.log_noise_variance)
    means = problem.broadcast_means(parameters.process_mean)
    coefficients = problem.broadcast_persistence(parameters.persistence)

    mean_error = parameters.process_mean - prior_location
    z_errors = jnp.vstack([mean_error, problem.compute_shocks(parameters)])
    precisions = materialize_arrays(polya_gamma.transform_draws(z_errors, 1.0, *draws.polya_gamma))
    mean_precision, shock_precision = precisions[0], precisions[1:]

    observations, observation_precision = _sample_pseudo_observations(
        draws.components, innovations, jnp.minimum(parameters.log_variance, MAX_LOG_VARIANCE)
    )
    is_informative = problem.period_mask[:, None] & (parameters.log_variance < MAX_LOG_VARIANCE)
    observation_precision = jnp.where(is_informative, observation_precision, 0)
    weighted = observation_precision * jnp.where(observation_precision > 0, observations - means, 0)
    chain = markov_chain.GaussianChain(
        observation_precision, weighted, 1 / shock_precision, coefficients, 1.0
    )
    h = means + markov_chain.sample_chain(chain, 1, draws.log_variance)[0]

    is_in_process = problem.period_mask.at[0].set(False)[:, None]
    shock_precision = jnp.where(is_in_process, shock_precision, 0)
    centered = h - prior_location
    quasi_differences = centered - coefficients * shift_forward(centered, 0.0)
    process_mean = prior_location + _sample_slopes(
        quasi_differences, 1 - coefficients, shock_precision, draws.process_mean, mean_precision
    )
    parameters = parameters._replace(log_variance=h, process_mean=process_mean)
    if problem.persistence_shapes is None:
        return parameters

    # Propose phi from its likelihood, and accept by the ratio of its prior densities.
    deviations = jnp.where(is_in_process, h - process_mean[None], 0)
    lagged = shift_forward(deviations, 0.0)
    proposal = _sample_slopes(deviations, lagged, shock_precision, draws.persistence)
    log_prior = problem.compute_persistence_log_prior
    log_ratio = log_prior(proposal) - log_prior(parameters.persistence)
    persistence = _accept_proposal(
        draws.persistence_acceptance, log_ratio, proposal, parameters.persistence
    )
    return parameters._replace(persistence=persistence)


def _sample_constant_noise(
    problem: ShrinkageProblem,
    parameters: VarianceParameters,
    residuals: Series,
    draws: MetropolisDraws,
) -> VarianceParameters:
    """Take an independence Metropolis step, since the prior on mu depends on sigma.

    The proposal is Marsaglia and Tsang's (2000) for the gamma distribution of the precision: the
    cube of a normal variable. Their rejection weight enters the ratio, in place of a loop.
    """
    prior_shape, prior_rate = problem.noise_prior
    shape = prior_shape + problem.signal.observed.sum(dtype=residuals.dtype) / 2 - 1 / 3
    log_central_variance = jnp.log((prior_rate + residuals @ residuals / 2) / shape)
    root_sd = (9 * shape) ** -0.5

    def compute_log_weight(log_noise_variance: Series) -> Scalar:
        log_cube = log_central_variance - log_noise_variance[0]
        normal = jnp.expm1(log_cube / 3) / root_sd
        log_rejection_weight = normal**2 / 2 + shape * (log_cube - jnp.expm1(log_cube))
        log_prior = problem.compute_mean_log_prior(parameters.process_mean, log_noise_variance)
        return log_rejection_weight + log_prior

    current = parameters.log_noise_variance
    proposal = jnp.full_like(current, log_central_variance - 3 * jnp.log1p(root_sd * draws.step))
    log_ratio = compute_log_weight(proposal) - compute_log_weight(current)
    log_noise_variance = _accept_proposal(draws.acceptance, log_ratio, proposal, current)
    return parameters._replace(log_noise_variance=log_noise_variance)


def _sample_stochastic_volatility(
    problem: ShrinkageProblem, parameters: VarianceParameters, residuals: Series, draws: SweepDraws
) -> VarianceParameters:
    """Draw the increments' variance with the log noise variances integrated out, and then those."""
    observations, precision = _sample_pseudo_observations(
        draws.noise_components, residuals, parameters.log_noise_variance
    )
    precision = jnp.where(problem.signal.observed, precision, 0)

    def build_chain(log_volatility_variance: Array) -> markov_chain.GaussianChain:
        W = problem.compute_volatility_variances(log_volatility_variance)
        return markov_chain.GaussianChain(
            precision, precision * observations, W, 1.0, DIFFUSE_VARIANCE
        )

    def compute_log_density(log_volatility_variance: Array) -> Array:
        log_likelihood = markov_chain.compute_log_normalizer(
            build_chain(log_volatility_variance), 1
        )
        return log_likelihood + problem.compute_volatility_log_prior(log_volatility_variance)

    log_volatility_variance = _take_random_walk_step(
        draws.noise, compute_log_density, parameters.log_volatility_variance
    )
    log_noise_variance, _ = markov_chain.sample_chain(
        build_chain(log_volatility_variance), 1, draws.log_noise_variance
    )
    return parameters._replace(
        log_noise_variance=log_noise_variance, log_volatility_variance=log_volatility_variance
    )


def _quantize_parameters(parameters: VarianceParameters) -> VarianceParameters:
    """Round to a fine grid. The chain would amplify the rounding error of rescaling or `vmap`."""
    return jax.tree.map(
        lambda values: jnp.round(values * QUANTIZATION_SCALE) / QUANTIZATION_SCALE, parameters
    )


def run_sweep(problem: ShrinkageProblem, state: GibbsState, key: PRNGKeyArray) -> GibbsState:
    """Draw every block once."""
    draws = draw_sweep(key, state.paths)
    signal = problem.signal
    parameters: VarianceParameters = jax.lax.cond(
        state.sweep_count % SHIFT_INTERVAL == 0,
        lambda: _sample_shift(problem, state.parameters, draws.shift),
        lambda: state.parameters,
    )
    paths, innovations, fitted = signal.sample_paths(*parameters.compute_variances(), draws.paths)
    parameters = _sample_process(problem, parameters, innovations, draws)
    residuals = jnp.where(signal.observed, signal.y - fitted, 0)
    if problem.volatility_scale is None:
        with_new_noise = _sample_constant_noise(problem, parameters, residuals, draws.noise)
    else:
        with_new_noise = _sample_stochastic_volatility(problem, parameters, residuals, draws)
    parameters = tree_where(state.sweep_count < FIXED_NOISE_SWEEPS, parameters, with_new_noise)
    return GibbsState(_quantize_parameters(parameters), paths, state.sweep_count + 1)
