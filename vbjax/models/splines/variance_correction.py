"""Corrections for the posterior variance that the mean-field approximation omits.

The variational factors treat the mean, the dispersion and each variance component as independent,
so each underestimates its variance. The reported Gaussians account for all three dependencies.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from vbjax.backend.control_flow import map_by_device, map_items
from vbjax.backend.conversion import copy_to_host
from vbjax.backend.namespace import get_namespace
from vbjax.backend.reductions import normalize_log_weights
from vbjax.models.splines.arrowhead import ArrowheadMatrix, LowRankCovariance, Vector
from vbjax.models.splines.data import DISPERSION, MEAN
from vbjax.models.splines.likelihood import (
    Factors,
    compute_predictor_moments,
    compute_site,
    differentiate_likelihood,
)
from vbjax.models.splines.moments import Moments
from vbjax.models.splines.prior import BlockValues, CoefficientPrior, GaussianFactor
from vbjax.models.splines.problem import SplineProblem
from vbjax.models.splines.variance_components import (
    compute_evidence_derivatives,
    optimize_log_precision,
)
from vbjax.typing import Array, Scalar

MIN_CURVATURE = 0.1
# The quadrature rule for a log precision, in standard deviations from its mode. The grid is
# stretched because the right tail, towards zero variance, can be as heavy as an exponential's.
_UNIFORM_GRID = np.linspace(-2.7, 3.6, 10)
QUADRATURE_NODES = _UNIFORM_GRID + _UNIFORM_GRID**3 / 15
QUADRATURE_WEIGHTS = 1 + _UNIFORM_GRID**2 / 5


class CorrectedPosterior(NamedTuple):
    """The moments of one predictor's coefficients and of each of its log precisions."""

    mean: Vector
    covariance: LowRankCovariance
    degrees_of_freedom: Vector
    log_precision_mean: BlockValues
    log_precision_variance: BlockValues


class _QuadratureResult(NamedTuple):
    """Averages over the log precisions.

    `between_root` is a square root of the covariance of the coefficients' conditional mean. At
    `matched_log_precision` the model has its average degrees of freedom.
    """

    mean: Vector
    between_root: Float[Array, "entry node"]
    matched_log_precision: BlockValues
    log_precision_mean: BlockValues
    log_precision_variance: BlockValues


def compute_marginal_information(problem: SplineProblem, factors: Factors) -> list[ArrowheadMatrix]:
    """Return the information about each predictor when the other is unknown.

    For the mean, a row's noise variance is its posterior mean, which exceeds the inverse of its
    mean precision. For the dispersion, as in REML, a row loses the fraction that was used to fit
    the mean. That is the diagonal of 2H - HH for the hat matrix H, which equals H minus its
    derivative with respect to a common shift of the log precisions.
    """
    xp = get_namespace(factors)
    mean_prior = problem.priors[MEAN]
    mean_site = mean_prior.recover_site(factors[MEAN])

    def compute_mean_variance(log_shift: Scalar) -> Array:
        factor = mean_prior.compute_factor(mean_site, factors[MEAN].log_precision + log_shift)
        return copy_to_host(compute_predictor_moments(problem, factor, MEAN).variance)

    # A central difference reuses the compiled pass over the rows.
    dtype = factors[MEAN].mean.dtype
    step = float(np.finfo(dtype).eps) ** 0.25
    below, above = map_by_device(compute_mean_variance, xp.asarray([-step, step], dtype))
    moments = [compute_predictor_moments(problem, factors[i], i) for i in (MEAN, DISPERSION)]
    _, gradients = differentiate_likelihood(problem, moments)
    moments, gradients = copy_to_host((moments, gradients))
    unweighted_leverage = moments[MEAN].variance - (above - below) / (2 * step)

    # The derivative with respect to a row's variance is minus half of its information.
    mean_gradient = xp.minimum(gradients[MEAN].variance, 0)
    leverage = xp.minimum(-2 * mean_gradient * unweighted_leverage, 1)
    corrected_gradients = [
        mean_gradient * xp.exp(-moments[DISPERSION].variance),
        xp.minimum(gradients[DISPERSION].variance, 0) * (1 - leverage),
    ]
    zeros = xp.zeros_like(leverage)
    return [
        compute_site(problem, factors[part].mean, part, Moments(zeros, gradient)).information
        for part, gradient in enumerate(corrected_gradients)
    ]


def refit_variance_components(
    prior: CoefficientPrior, factor: GaussianFactor, information: ArrowheadMatrix
) -> GaussianFactor:
    """Return the dispersion's `factor`, with variance components optimized under `information`.

    The uncorrected information attributes too much of the variation to noise: with four rows per
    group, the standard deviation of a random intercept is a third too small.
    """
    if prior.is_empirical:
        return factor
    site = prior.recover_site(factor)._replace(information=information)
    return prior.compute_factor(site, optimize_log_precision(prior, site, factor.log_precision))


def marginalize_variance_components(
    prior: CoefficientPrior, factor: GaussianFactor, information: ArrowheadMatrix
) -> CorrectedPosterior:
    """Return the posterior with the variance components integrated out.

    By the law of total variance, its covariance is that of the conditional mean plus a conditional
    covariance, which is evaluated under `information` at the average degrees of freedom.
    """
    xp = get_namespace(factor)
    if prior.blocks and not prior.is_empirical:
        quadrature = _integrate_log_precisions(prior, factor)
    else:
        quadrature = _QuadratureResult(
            mean=factor.mean,
            between_root=xp.zeros((prior.size, 0), factor.mean.dtype),
            matched_log_precision=factor.log_precision,
            log_precision_mean=factor.log_precision,
            log_precision_variance=xp.zeros_like(factor.log_precision),
        )
    site = prior.recover_site(factor)._replace(information=information)
    conditional = prior.compute_factor(site, quadrature.matched_log_precision)
    root = xp.concatenate([conditional.covariance.root, quadrature.between_root], axis=1)
    return CorrectedPosterior(
        mean=quadrature.mean,
        covariance=LowRankCovariance(root, conditional.covariance.diagonal),
        degrees_of_freedom=prior.compute_degrees_of_freedom(conditional),
        log_precision_mean=quadrature.log_precision_mean,
        log_precision_variance=quadrature.log_precision_variance,
    )


def _integrate_log_precisions(prior: CoefficientPrior, factor: GaussianFactor) -> _QuadratureResult:
    """Integrate over each log precision with the others fixed, and sum the effects."""
    xp = get_namespace(factor)
    site = prior.recover_site(factor)
    dtype = factor.mean.dtype
    block_count = len(prior.blocks)
    _, negative_hessian = compute_evidence_derivatives(prior, factor)
    curvature = xp.maximum(negative_hessian.diagonal(), MIN_CURVATURE)
    shifts = QUADRATURE_NODES.astype(dtype)[None] / curvature[:, None] ** 0.5

    def evaluate_node(shift: BlockValues) -> tuple[Scalar, Vector, Scalar]:
        shifted = prior.compute_factor(site, factor.log_precision + shift)
        total_edf = prior.compute_degrees_of_freedom(shifted).sum()
        return prior.compute_log_evidence(site, shifted), shifted.mean, total_edf

    # The leading axes are (block, node).
    nodes = shifts[:, :, None] * np.eye(block_count, dtype=dtype)[:, None]
    log_evidence, means, edf = (
        values.reshape(*shifts.shape, *values.shape[1:])
        for values in map_by_device(evaluate_node, nodes.reshape(-1, block_count), 1)
    )
    log_weights = log_evidence + np.log(QUADRATURE_WEIGHTS, dtype=dtype)[None]
    weights = normalize_log_weights(log_weights.T).T

    block_means = xp.einsum("bn,bne->be", weights, means)
    deviations = (means - block_means[:, None]) * weights[..., None] ** 0.5
    mean_edf = (weights * edf).sum(axis=1)
    # The degrees of freedom decrease with the precision, and `interp` needs increasing values.
    matched_shift = map_items(xp, lambda row: xp.interp(*row), (-mean_edf, -edf, shifts), 1)
    mean_shift = (weights * shifts).sum(axis=1)
    return _QuadratureResult(
        mean=factor.mean + (block_means - factor.mean[None]).sum(axis=0),
        between_root=deviations.reshape(-1, prior.size).T,
        matched_log_precision=factor.log_precision + matched_shift,
        log_precision_mean=factor.log_precision + mean_shift,
        log_precision_variance=(weights * (shifts - mean_shift[:, None]) ** 2).sum(axis=1),
    )
