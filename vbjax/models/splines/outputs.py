"""The posterior in the data's units, from the variational factors or from NUTS draws."""

import jax
from jaxtyping import Float, PRNGKeyArray

from vbjax.backend.namespace import get_namespace
from vbjax.models.splines.arrowhead import Vector
from vbjax.models.splines.basis import AdditiveBasis
from vbjax.models.splines.data import DISPERSION, MEAN, PREFIXES
from vbjax.models.splines.density import SplineParameters, WhitenedProblem, unwhiten_coefficients
from vbjax.models.splines.likelihood import Factors
from vbjax.models.splines.predictor_posterior import (
    GaussianPredictorPosterior,
    SampledPredictorPosterior,
    SplineJointPosterior,
)
from vbjax.models.splines.prior import BlockValues
from vbjax.models.splines.problem import SplineProblem
from vbjax.models.splines.variance_correction import (
    compute_marginal_information,
    marginalize_variance_components,
    refit_variance_components,
)
from vbjax.posterior.marginals import Empirical, LogNormal, Marginal, Point
from vbjax.posterior.outputs import Posterior
from vbjax.typing import Array

# Under a log or logit link, linear extrapolation is an exponential trend, which soon becomes
# implausible. Each predictor therefore levels off over about this multiple of the covariate's
# range. The dispersion, which is estimated less precisely, levels off sooner.
SATURATION_DISTANCES = (1.0, 0.25)


def _sum_by_term(basis: AdditiveBasis, degrees_of_freedom: Vector) -> BlockValues:
    """Return the degrees of freedom of each spline, including its slope, and of each grouping."""
    xp = get_namespace(degrees_of_freedom)
    terms = basis.spline_slices + basis.grouping_slices
    return xp.array([degrees_of_freedom[term].sum() for term in terms], degrees_of_freedom.dtype)


def _compute_roughness(basis: AdditiveBasis, variances: BlockValues) -> Float[Array, " spline"]:
    return (
        get_namespace(basis, variances).array(basis.roughness, variances.dtype)
        * variances[: len(basis.knots)]
    )


def _get_saturation_distance(problem: SplineProblem, part: int) -> float | None:
    if part == MEAN and problem.family.has_identity_link:
        return None
    return SATURATION_DISTANCES[part]


def build_variational_posterior(problem: SplineProblem, factors: Factors) -> Posterior:
    """Return the posterior from `factors`, with the variance corrections applied."""
    xp = get_namespace(factors)
    information = compute_marginal_information(problem, factors)
    dispersion_factor = refit_variance_components(
        problem.priors[DISPERSION], factors[DISPERSION], information[DISPERSION]
    )
    marginals: dict[str, Marginal] = {}
    predictors = []
    for part, factor in enumerate([factors[MEAN], dispersion_factor]):
        prefix, basis, prior = PREFIXES[part], problem.bases[part], problem.priors[part]
        corrected = marginalize_variance_components(prior, factor, information[part])
        predictor = GaussianPredictorPosterior(
            basis=basis,
            roughness=_compute_roughness(basis, xp.exp(-factor.log_precision)),
            saturation_distance=_get_saturation_distance(problem, part),
            mean=corrected.mean,
            covariance=corrected.covariance,
        )
        predictors.append(predictor)

        groupings = slice(len(basis.knots), None)
        log_sd_variance = corrected.log_precision_variance[groupings] / 4
        log_sd = (log_sd_variance - corrected.log_precision_mean[groupings]) / 2
        mean_sd = basis.scale * xp.exp(log_sd)
        group_sd = Point(mean_sd) if prior.is_empirical else LogNormal(mean_sd, log_sd_variance)
        marginals[f"{prefix}edf"] = Point(_sum_by_term(basis, corrected.degrees_of_freedom))
        marginals[f"{prefix}coef"] = predictor.compute_coefficient_marginal()
        marginals[f"{prefix}group_sd"] = group_sd
    return Posterior(marginals, SplineJointPosterior(tuple(predictors)))


def compute_draw_outputs(
    whitened: WhitenedProblem, parameters: SplineParameters, key: PRNGKeyArray
) -> dict[str, Array]:
    """Return the standardized coefficients, log precisions and degrees of freedom at one draw."""
    problem = whitened.problem
    noise = jax.random.normal(key, (len(PREFIXES),), problem.outcome_variance.dtype)
    outputs = {"extrapolation_noise": noise}
    for part, prefix in enumerate(PREFIXES):
        basis, prior = problem.bases[part], problem.priors[part]
        coefficients, factor = unwhiten_coefficients(
            prior, whitened.factors[part], parameters[part]
        )
        outputs[f"{prefix}coef"] = coefficients
        outputs[f"{prefix}log_precision"] = factor.log_precision
        outputs[f"{prefix}edf"] = _sum_by_term(basis, prior.compute_degrees_of_freedom(factor))
    return outputs


def build_sampled_posterior(problem: SplineProblem, draws: dict[str, Array]) -> Posterior:
    """Return the posterior from the stacked results of `compute_draw_outputs`."""
    xp = get_namespace(draws)
    marginals: dict[str, Marginal] = {}
    predictors = []
    for part, prefix in enumerate(PREFIXES):
        basis, prior = problem.bases[part], problem.priors[part]
        log_precision = draws[f"{prefix}log_precision"]
        predictor = SampledPredictorPosterior(
            basis=basis,
            roughness=_compute_roughness(basis, xp.exp(-log_precision).mean(axis=0)),
            saturation_distance=_get_saturation_distance(problem, part),
            draws=draws[f"{prefix}coef"].T,
            extrapolation_noise=draws["extrapolation_noise"][:, part],
        )
        predictors.append(predictor)

        group_sd = Empirical.from_draws(
            basis.scale * xp.exp(-log_precision[:, len(basis.knots) :] / 2)
        )
        marginals[f"{prefix}edf"] = Point(draws[f"{prefix}edf"].mean(axis=0))
        marginals[f"{prefix}coef"] = predictor.compute_coefficient_marginal()
        marginals[f"{prefix}group_sd"] = Point(group_sd.mean) if prior.is_empirical else group_sd
    return Posterior(marginals, SplineJointPosterior(tuple(predictors)))
