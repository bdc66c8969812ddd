"""Optimization of the variance components of one predictor, with its coefficients profiled out.

Alternating between the coefficients and their variances would take hundreds of iterations, so the
log evidence under a site is maximized directly.
"""

from typing import NamedTuple

from jaxtyping import Float, Int

from vbjax.backend.control_flow import tree_where, while_loop
from vbjax.backend.linalg import compute_whitener
from vbjax.backend.namespace import get_namespace
from vbjax.models.splines.prior import (
    BlockValues,
    CoefficientPrior,
    GaussianFactor,
    Site,
    make_zero_factor,
)
from vbjax.typing import Array, Flag, Scalar

MAX_LOG_PRECISION = 40.0
MAX_STEPS = 50
MAX_STEP_LENGTH = 3.0
GAIN_TOLERANCE = 1e-6


class _LevenbergMarquardtState(NamedTuple):
    proposal: BlockValues
    predicted_gain: Scalar
    best_factor: GaussianFactor
    best_log_evidence: Scalar
    damping: Scalar
    step_count: Int[Array, ""] | int


def compute_evidence_derivatives(
    prior: CoefficientPrior, factor: GaussianFactor
) -> tuple[BlockValues, Float[Array, "block block"]]:
    """Return the gradient and the negative Hessian of the log evidence in the log precisions."""
    xp = get_namespace(factor.mean)
    root, diagonal = factor.covariance
    mean, variance = factor.mean, factor.covariance.variance
    indicators = prior.block_indicators
    precision = xp.exp(factor.log_precision)
    penalties = precision * (indicators @ (mean**2 + variance)) / 2

    hyperprior_gradient, hyperprior_curvature = prior.differentiate_hyperprior(factor.log_precision)

    # The posterior covariance of the blocks' sums of squares, divided by 4.
    block_roots = [root[start:stop] for start, stop in prior.blocks]
    gram_matrices = xp.stack([(block.T @ block).ravel() for block in block_roots])
    projected_means = (indicators * mean[None]) @ root
    diagonal_terms = indicators @ (diagonal * (variance - diagonal / 2 + mean**2))
    low_rank_terms = gram_matrices @ gram_matrices.T / 2 + projected_means @ projected_means.T
    covariance = low_rank_terms + xp.diag(diagonal_terms)

    penalty_covariance = xp.outer(precision, precision) * covariance
    negative_hessian = xp.diag(penalties - hyperprior_curvature) - penalty_covariance
    return hyperprior_gradient - penalties, negative_hessian


def take_newton_step(
    prior: CoefficientPrior, factor: GaussianFactor, damping: Scalar | float = 0.0
) -> tuple[BlockValues, Scalar]:
    """Return the log precisions after a damped Newton step, and the predicted gain.

    Both are NaN if `damping` is too small to make the negative Hessian positive definite.
    """
    xp = get_namespace(factor.mean)
    gradient, negative_hessian = compute_evidence_derivatives(prior, factor)
    min_damping = xp.finfo(gradient.dtype).eps ** 0.5
    total_damping = damping + min_damping + xp.abs(gradient) / MAX_STEP_LENGTH
    whitener = compute_whitener(negative_hessian + xp.diag(total_damping))
    step = whitener @ gradient @ whitener
    log_precision = xp.clip(factor.log_precision + step, -MAX_LOG_PRECISION, MAX_LOG_PRECISION)
    return log_precision, gradient @ step


def optimize_log_precision(
    prior: CoefficientPrior, site: Site, initial_log_precision: BlockValues
) -> BlockValues:
    """Maximize the log evidence under `site` by the Levenberg-Marquardt method."""
    if not prior.blocks:
        return initial_log_precision
    xp = get_namespace(site, initial_log_precision)

    def should_continue(state: _LevenbergMarquardtState) -> Flag:
        # The negated comparison continues at NaN, which calls for more damping.
        return ~(state.predicted_gain < GAIN_TOLERANCE) & (state.step_count < MAX_STEPS)

    def run_step(state: _LevenbergMarquardtState) -> _LevenbergMarquardtState:
        factor = prior.compute_factor(site, state.proposal)
        log_evidence = prior.compute_log_evidence(site, factor)
        is_improvement = log_evidence >= state.best_log_evidence
        best_factor, best_log_evidence = tree_where(
            is_improvement | (state.step_count == 0),
            (factor, log_evidence),
            (state.best_factor, state.best_log_evidence),
        )
        damping = xp.where(is_improvement, state.damping / 8, 4 * state.damping + 0.1)
        proposal, predicted_gain = take_newton_step(prior, best_factor, damping)
        return _LevenbergMarquardtState(
            proposal, predicted_gain, best_factor, best_log_evidence, damping, state.step_count + 1
        )

    dtype = initial_log_precision.dtype
    initial_state = _LevenbergMarquardtState(
        proposal=initial_log_precision,
        predicted_gain=xp.ones((), dtype),
        best_factor=make_zero_factor(site.information, initial_log_precision),
        best_log_evidence=xp.full((), -xp.inf, dtype),
        damping=xp.zeros((), dtype),
        step_count=0,
    )
    state = while_loop(xp, should_continue, run_step, initial_state)
    converged = state.predicted_gain < GAIN_TOLERANCE
    return xp.where(converged, state.proposal, state.best_factor.log_precision)
