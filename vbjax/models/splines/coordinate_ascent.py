"""Coordinate ascent on the ELBO, alternating between the factors of the mean and the dispersion.

The posterior under a predictor's quadratic site is a natural-gradient step of unit length. For the
mean of a Gaussian outcome it is the exact update. The step is halved until the ELBO does not fall.
"""

from typing import NamedTuple

import jax

from vbjax.backend.control_flow import tree_where, while_loop
from vbjax.backend.conversion import copy_to_host
from vbjax.backend.namespace import get_namespace, stop_gradient
from vbjax.models.splines.arrowhead import ArrowheadMatrix, Vector
from vbjax.models.splines.basis import AdditiveBasis
from vbjax.models.splines.data import DISPERSION, MEAN
from vbjax.models.splines.likelihood import (
    Factors,
    compute_likelihood_and_site,
    compute_site,
)
from vbjax.models.splines.moments import Moments
from vbjax.models.splines.prior import (
    BlockValues,
    CoefficientPrior,
    GaussianFactor,
    Site,
    make_zero_factor,
)
from vbjax.models.splines.problem import SplineProblem
from vbjax.models.splines.variance_components import optimize_log_precision, take_newton_step
from vbjax.typing import Array, Flag, Scalar

INITIAL_LOG_PRECISION = -3.0
# A fraction of the outcome's variance. A fit that starts oversmoothed can stay oversmoothed.
INITIAL_NOISE_FRACTION = 0.2
MIN_STEP_SIZE = 2.0**-30
# A shorter step keeps the variance components fixed, which guarantees an ascent direction.
MIN_JOINT_STEP_SIZE = 2.0**-4
MOMENTUM = 0.9
MOMENTUM_START_SWEEP = 12
# In nats. The Laplace update's fixed point does not maximize the ELBO, so a step may lower it.
LAPLACE_ALLOWED_DECREASE = 1.0
# In nats. The default tolerance then leaves the factors about 0.02 sd from their optimum.
ELBO_CHANGE_SCALE = 30.0


class SplineState(NamedTuple):
    """The state of coordinate ascent.

    Attributes
    ----------
    log_likelihood
        The expected log likelihood under `factors`. It is undefined before the first sweep, whose
        steps are therefore always accepted.
    site
        The site of the predictor that is updated next: between sweeps, the mean.
    dispersion_step
        The change in the mean of the dispersion's factor during the last sweep.
    """

    factors: Factors
    log_likelihood: Scalar
    site: Site
    dispersion_step: Vector
    sweep_count: Scalar


class _LineSearchState(NamedTuple):
    candidate: SplineState
    elbo_change: Scalar
    step_size: Scalar


def initialize_state(problem: SplineProblem) -> SplineState:
    """Return constant predictors, with the site of a homoscedastic regression of link(y)."""
    xp = get_namespace(problem)

    def make_zeros(*shape: int) -> Array:
        return xp.zeros(shape, problem.outcome_variance.dtype)

    def make_constant_factor(basis: AdditiveBasis) -> GaussianFactor:
        tail_size = basis.layout.tail_size
        head_size = basis.size - tail_size
        information = ArrowheadMatrix(
            head=make_zeros(head_size, head_size),
            border=make_zeros(tail_size, head_size),
            tail=make_zeros(tail_size),
        )
        log_precision = make_zeros(len(basis.penalized_slices)) + INITIAL_LOG_PRECISION
        return make_zero_factor(information, log_precision)

    mean_basis, dispersion_basis = problem.bases
    linked_y, observed = copy_to_host((problem.chunks.linked_y, problem.chunks.observed))
    precision = mean_basis.scale**2 / (INITIAL_NOISE_FRACTION * problem.outcome_variance)
    weights = xp.where(observed, precision, 0)
    residuals = (linked_y - mean_basis.offset) / mean_basis.scale
    factors = make_constant_factor(mean_basis), make_constant_factor(dispersion_basis)
    gradient = Moments(weights * residuals, -weights / 2)
    site = compute_site(problem, factors[MEAN].mean, MEAN, gradient)
    return SplineState(
        factors=factors,
        log_likelihood=make_zeros(),
        site=site,
        dispersion_step=make_zeros(dispersion_basis.size),
        sweep_count=make_zeros(),
    )


def _take_damped_step(
    prior: CoefficientPrior,
    factor: GaussianFactor,
    target_site: Site,
    target_log_precision: BlockValues,
    step_size: Scalar | float,
) -> GaussianFactor:
    """Return the factor whose site and log precisions lie `step_size` of the way to the targets."""

    def interpolate(start: Array, end: Array, weight: Array | float = step_size) -> Array:
        return start + weight * (end - start)

    precision_step_size = get_namespace(factor).where(step_size < MIN_JOINT_STEP_SIZE, 0, step_size)
    log_precision = interpolate(factor.log_precision, target_log_precision, precision_step_size)
    site = jax.tree.map(interpolate, prior.recover_site(factor), target_site)
    return prior.compute_factor(site, log_precision)


def _replace_factor(factors: Factors, part: int, factor: GaussianFactor) -> Factors:
    return (factor, factors[DISPERSION]) if part == MEAN else (factors[MEAN], factor)


def _get_other_part(part: int) -> int:
    return DISPERSION if part == MEAN else MEAN


def _update_factor(
    problem: SplineProblem, state: SplineState, part: int, allowed_decrease: Scalar | float
) -> tuple[SplineState, Scalar]:
    """Step towards the posterior under `state.site`, with a backtracking line search.

    The ELBO may fall by `allowed_decrease`. Return the new state, which holds the site of the other
    predictor, and the absolute change in the ELBO extrapolated to a full step.
    """
    xp = get_namespace(state)
    prior = problem.priors[part]
    other_part = _get_other_part(part)
    current_factor = state.factors[part]
    is_first_sweep = state.sweep_count == 0
    use_pilot = is_first_sweep if part == MEAN else None
    target_log_precision = optimize_log_precision(prior, state.site, current_factor.log_precision)
    current_negative_kl = prior.compute_negative_kl(current_factor)
    rounding_error = 16 * xp.finfo(current_negative_kl.dtype).eps * xp.abs(state.log_likelihood)
    min_elbo_change = -(allowed_decrease + rounding_error)

    def try_half_step(search: _LineSearchState) -> _LineSearchState:
        step_size = search.step_size / 2
        factor = _take_damped_step(
            prior, current_factor, state.site, target_log_precision, step_size
        )
        if part == DISPERSION:
            use_momentum = (step_size >= 0.5) & (state.sweep_count >= MOMENTUM_START_SWEEP)
            momentum = xp.where(use_momentum, MOMENTUM * state.dispersion_step, 0)
            factor = factor._replace(mean=factor.mean + momentum)
        # If the search fails, keep the current factor, but still compute the other site.
        factor = tree_where(step_size < MIN_STEP_SIZE, current_factor, factor)
        factors = _replace_factor(state.factors, part, factor)
        log_likelihood, site = compute_likelihood_and_site(problem, factors, other_part, use_pilot)
        negative_kl_change = prior.compute_negative_kl(factor) - current_negative_kl
        elbo_change = (log_likelihood - state.log_likelihood) + negative_kl_change
        candidate = state._replace(factors=factors, log_likelihood=log_likelihood, site=site)
        return _LineSearchState(candidate, xp.where(is_first_sweep, 1, elbo_change), step_size)

    def should_continue(search: _LineSearchState) -> Flag:
        is_rejected = ~(search.elbo_change >= min_elbo_change)  # also true at NaN
        return (search.step_size > 1) | (is_rejected & (search.step_size >= MIN_STEP_SIZE))

    # The loop starts from a step size of 2, with placeholders that have the shapes of its results.
    other_factor = state.factors[other_part]
    placeholder_site = Site(other_factor.mean, other_factor.mean, other_factor.information)
    initial_search = _LineSearchState(
        candidate=state._replace(site=placeholder_site),
        elbo_change=current_negative_kl,
        step_size=xp.full_like(current_negative_kl, 2),
    )
    search = while_loop(xp, should_continue, try_half_step, initial_search)
    step_size = xp.maximum(search.step_size, MIN_JOINT_STEP_SIZE)
    return search.candidate, xp.abs(search.elbo_change) / step_size


def run_sweep(problem: SplineProblem, state: SplineState) -> tuple[SplineState, Scalar]:
    """Update both factors, and return the new state and the size of the change.

    If the mean can interpolate a row, the dispersion at that row converges slowly along a ridge of
    the ELBO. After `MOMENTUM_START_SWEEP` sweeps the dispersion's step therefore has momentum, and
    may lower the ELBO by as much as the mean's step has just raised it.
    """
    xp = get_namespace(state)
    intermediate, mean_change = _update_factor(problem, state, MEAN, allowed_decrease=0.0)
    mean_gain = (compute_elbo(problem, intermediate) - compute_elbo(problem, state)).clip(0)
    allowed_decrease = xp.where(state.sweep_count >= MOMENTUM_START_SWEEP, mean_gain, 0)
    if problem.uses_laplace:
        allowed_decrease += LAPLACE_ALLOWED_DECREASE
    updated, dispersion_change = _update_factor(problem, intermediate, DISPERSION, allowed_decrease)
    updated = updated._replace(
        dispersion_step=updated.factors[DISPERSION].mean - state.factors[DISPERSION].mean,
        sweep_count=state.sweep_count + 1,
    )
    return updated, (mean_change + dispersion_change) / ELBO_CHANGE_SCALE


def apply_fixed_point_map(problem: SplineProblem, state: SplineState) -> SplineState:
    """Run a differentiable sweep, with a step size of 0.5 and no line search."""
    factors, site = state.factors, state.site
    for part, prior in enumerate(problem.priors):
        log_precision = factors[part].log_precision
        if prior.blocks:
            log_precision, _ = take_newton_step(prior, prior.compute_factor(site, log_precision))
        factor = _take_damped_step(prior, factors[part], site, log_precision, step_size=0.5)
        factors = _replace_factor(factors, part, factor)
        log_likelihood, site = compute_likelihood_and_site(problem, factors, _get_other_part(part))
    dispersion_step, sweep_count = stop_gradient((state.dispersion_step, state.sweep_count))
    return SplineState(factors, log_likelihood, site, dispersion_step, sweep_count)


def compute_elbo(problem: SplineProblem, state: SplineState) -> Scalar:
    """Return the ELBO in the data's units, including all constants."""
    parts = zip(problem.priors, state.factors, strict=True)
    return state.log_likelihood + sum(prior.compute_negative_kl(factor) for prior, factor in parts)
