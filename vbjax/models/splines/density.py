"""The log posterior for NUTS, in coordinates in which it is close to a standard normal.

Given the log precisions, the variational sites define a Gaussian for the coefficients. The sampled
parameters are the log precisions and the coefficients whitened by that Gaussian. This is an exact
change of variables, which removes the funnel between penalized coefficients and their variance.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from vbjax.backend.control_flow import iterate_until
from vbjax.models.splines.arrowhead import Vector
from vbjax.models.splines.coordinate_ascent import SplineState, initialize_state, run_sweep
from vbjax.models.splines.likelihood import Factors, compute_variance_floor_term
from vbjax.models.splines.moments import Moments
from vbjax.models.splines.prior import BlockValues, CoefficientPrior, GaussianFactor
from vbjax.models.splines.problem import Chunk, SplineProblem
from vbjax.typing import Flag, Scalar

# The stopping rule of the variational fit that defines the coordinates.
MAX_SWEEPS = 100
SWEEP_TOLERANCE = 1e-3


class WhitenedProblem(NamedTuple):
    """The problem, and the variational factors that define the sampler's coordinates."""

    problem: SplineProblem
    factors: Factors


class PredictorParameters(NamedTuple):
    """One predictor's whitened coefficients, and its log precisions minus the variational ones."""

    whitened_coefficients: Vector
    log_precision_shift: BlockValues


SplineParameters = tuple[PredictorParameters, ...]


def whiten_problem(problem: SplineProblem) -> tuple[WhitenedProblem, SplineParameters]:
    """Fit by coordinate ascent, and return the new coordinates and their origin."""

    def run_step(state: SplineState) -> tuple[SplineState, Flag]:
        state, change = run_sweep(problem, state)
        return state, change < SWEEP_TOLERANCE

    state, _ = iterate_until(jnp, run_step, initialize_state(problem), MAX_SWEEPS)
    origin = tuple(
        PredictorParameters(jnp.zeros_like(factor.mean), jnp.zeros_like(factor.log_precision))
        for factor in state.factors
    )
    return WhitenedProblem(problem, state.factors), origin


def unwhiten_coefficients(
    prior: CoefficientPrior, variational_factor: GaussianFactor, parameters: PredictorParameters
) -> tuple[Vector, GaussianFactor]:
    """Return the standardized coefficients at `parameters`, and the Gaussian that whitens them."""
    log_precision = variational_factor.log_precision
    if not prior.is_empirical:
        log_precision = log_precision + parameters.log_precision_shift
    factor = prior.compute_factor(prior.recover_site(variational_factor), log_precision)
    root, diagonal = factor.covariance
    head_size = len(factor.information.head)
    whitened = parameters.whitened_coefficients
    tail_noise = jnp.pad(diagonal[head_size:] ** 0.5 * whitened[head_size:], (head_size, 0))
    return factor.mean + root @ whitened[:head_size] + tail_noise, factor


def compute_log_density(whitened: WhitenedProblem, parameters: SplineParameters) -> Scalar:
    """Return the log posterior density of `parameters`, up to a constant."""
    problem = whitened.problem
    log_prior = jnp.zeros((), problem.outcome_variance.dtype)
    coefficient_tables = []
    for part, prior in enumerate(problem.priors):
        coefficients, factor = unwhiten_coefficients(
            prior, whitened.factors[part], parameters[part]
        )
        dense, *tables = problem.bases[part].layout.tabulate_vector(coefficients)
        padded_size = problem.chunks.design_matrices[part].dense.shape[-1]
        coefficient_tables.append([jnp.pad(dense, (0, padded_size - len(dense))), *tables])
        penalty = prior.compute_precision(factor.log_precision) @ coefficients**2
        # Up to a constant, the ELBO's hyperprior terms are also the log prior of the precisions.
        log_hyperprior = prior.compute_hyperprior_terms(factor.log_precision)
        log_prior += (factor.log_determinant - penalty) / 2 + log_hyperprior
        if prior.is_empirical:
            # The shifts then have no effect, but the sampler needs a proper density for them.
            shift = parameters[part].log_precision_shift
            log_prior -= shift @ shift / 2

    def compute_log_likelihood(chunk: Chunk) -> Scalar:
        parts = zip(problem.bases, chunk.design_matrices, coefficient_tables, strict=True)
        location, dispersion = (
            basis.offset + basis.scale * matrix.multiply_tables(tables)
            for basis, matrix, tables in parts
        )
        terms = problem.family.compute_log_density(chunk.linked_y, location, dispersion)
        terms += compute_variance_floor_term(
            problem.outcome_variance, Moments.from_point(dispersion)
        )
        return jnp.where(chunk.observed, terms, 0).sum()

    return log_prior + lax.map(compute_log_likelihood, problem.chunks).sum()
