"""An estimator's standardised forecast, and its conversion to outputs in the data's units."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from vbjax.backend.indexing import tree_take
from vbjax.backend.namespace import get_namespace
from vbjax.causal.error_correlation import estimate_error_correlation
from vbjax.causal.predictive import CounterfactualDistribution
from vbjax.causal.standardization import StandardizedPanel
from vbjax.posterior.marginals import Marginal, Point
from vbjax.posterior.outputs import Posterior
from vbjax.typing import Array, Flag, Scalar

# Standardised placebo errors on real panels resemble a t with this many degrees of freedom.
PLACEBO_ERROR_DF = 7


class Forecast(NamedTuple):
    """Each treated unit's standardised counterfactual, and the distribution of its error.

    Attributes
    ----------
    errors, df
        A multivariate t whose scale matrix is the sum of the outer products of these paths.
    weights
        The mean post-treatment donor weights. Units that share donors have correlated errors.
    placebo_count
        The number of placebos that calibrated `errors`.
    outputs
        The estimator's additional outputs, in the data's units.
    heavy_tails
        Whether to allow for the heavier-than-normal tails of placebo errors.
    placebo_errors
        Each cohort's placebo errors, if they equal those of a fit without the treated units.
    is_censored
        Whether the counterfactual's quantiles and draws are at least zero.
    """

    mean: Float[Array, "treated time"]
    errors: Float[Array, "treated path time"]
    df: Scalar
    weights: Float[Array, "treated unit"]
    placebo_count: Int[Array, ""]
    outputs: dict[str, Marginal]
    heavy_tails: Flag
    converged: Flag = np.True_
    placebo_errors: Float[Array, "cohort placebo time"] | None = None
    is_censored: Flag = np.False_


def convert_to_posterior(panel: StandardizedPanel, forecast: Forecast) -> Posterior:
    """Return the counterfactuals, the effects and the additional outputs in the data's units."""
    xp = get_namespace(panel, forecast)
    scale, assignment = panel.scale, panel.assignment
    # The excess kurtosis of an average falls in proportion to its number of units.
    tail_df = PLACEBO_ERROR_DF * assignment.treated.sum(dtype=scale.dtype)
    inverse_tail_df: Array = xp.asarray(forecast.heavy_tails, scale.dtype) / tail_df
    masks = assignment.unit_masks
    offset, observed, unit_weights = tree_take(
        (panel.offset.T, panel.outcomes.T, panel.unit_weights.T), masks.unit
    )
    training = masks.training & masks.evaluation.any(axis=1)[:, None]
    unit_weights = xp.where(masks.evaluation, unit_weights, 0)
    outcomes = xp.where(assignment.donors[None], panel.Y, panel.outcomes)
    placebo_errors = forecast.placebo_errors
    distribution = CounterfactualDistribution(
        mean=offset + scale * forecast.mean,
        errors=scale * forecast.errors,
        correlation=estimate_error_correlation(
            forecast.weights, observed - forecast.mean, training
        ),
        df=1 / (1 / forecast.df + inverse_tail_df),
        scale_to_sd_ratio=xp.sqrt(1 - 2 * inverse_tail_df),
        # No interval is narrower than the rounding error of the estimate.
        min_sd=scale * xp.finfo(scale.dtype).eps ** 0.6,
        Y=panel.offset + scale * outcomes,
        minimum=xp.where(forecast.is_censored, 0, xp.finfo(scale.dtype).min).astype(scale.dtype),
        treated=assignment.treated,
        evaluation=masks.evaluation,
        effect_weights=unit_weights / unit_weights.sum(),
        placebo_errors=None if placebo_errors is None else scale * placebo_errors,
        is_converged=panel.converged & forecast.converged,
    )
    point_estimates = {
        "slopes": Point(panel.slopes),
        "placebos": Point(forecast.placebo_count.astype(scale.dtype)),
    }
    marginals = distribution.compute_marginals() | point_estimates | forecast.outputs
    return Posterior(marginals, distribution)
