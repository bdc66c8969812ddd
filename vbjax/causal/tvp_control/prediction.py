"""Predictive moments of the treated units and of the placebos, given the hyperparameters."""

from typing import NamedTuple

from jaxtyping import Float

from vbjax.backend.indexing import find_span, tree_take
from vbjax.backend.namespace import get_namespace
from vbjax.causal.masked_statistics import make_equal_weights
from vbjax.causal.tvp_control import density, filtering
from vbjax.causal.tvp_control.cohort import Cohort, shrink_logarithms
from vbjax.causal.tvp_control.density import Errors, ModelFit
from vbjax.causal.tvp_control.regression import Rows
from vbjax.typing import Array

# A unit's log innovation variance is shrunk to the units' mean by this many periods.
VARIANCE_PRIOR_COUNT = 2.0


class Moments(NamedTuple):
    """Prediction errors and their predictive variances, in the units of `Cohort.Y`."""

    error: Array
    variance: Array


class Predictions(NamedTuple):
    """Forecasts under each draw of the hyperparameters.

    Attributes
    ----------
    log_density, placebo_log_density
        The log posterior of each draw, and that which each donor would have as the treated unit.
    members
        As (draw, row, member). The rows are `find_span(post_treatment)`, then the average
        over `exposure`.
    placebo_averages
        As (draw, unit), for the average over `exposure`.
    """

    log_density: Float[Array, " draw"]
    placebo_log_density: Float[Array, "draw unit"]
    members: Moments
    placebo_averages: Moments


def estimate_innovation_variances(cohort: Cohort, fit: ModelFit) -> tuple[Array, Array]:
    """Return the innovation variances of all units and of the members, in the units of `cohort.Y`.

    Their logarithms are shrunk to the mean over the units. A flat unit takes that mean.
    """
    xp = get_namespace(cohort, fit.sum_of_squares)
    count, members = cohort.innovation_count, cohort.members
    # Imputed outcomes add almost nothing to the sums of squares.
    counts = xp.maximum(cohort.training.astype(count.dtype) @ cohort.observed - 1, 0)
    positive_counts = xp.maximum(counts, 1)
    log_squares = xp.log(fit.sum_of_squares * (count / positive_counts)[None])
    shares = cohort.variation * positive_counts / (cohort.variation @ positive_counts)
    shrunk = shrink_logarithms(log_squares, shares, cohort.variance_noise / count)
    pooled = (log_squares @ shares)[:, None]
    own_share = (cohort.variation * counts / (counts + VARIANCE_PRIOR_COUNT))[None]
    variances = xp.exp(pooled + own_share * (shrunk - pooled) + 2 * fit.dense.log_scale) / count
    sparse_gain = fit.sparse.sum_of_squares / fit.sum_of_squares[:, members]
    return variances, variances[:, members] * sparse_gain ** own_share[:, members]


def compute_relative_variances(
    fit: ModelFit, innovations: Rows, errors: Errors, idiosyncratic: Float[Array, "draw row"]
) -> tuple[Float[Array, "draw row unit"], Float[Array, "draw row"]]:
    """Return the placebos' and the members' predictive variances over their innovation variance."""
    xp = get_namespace(innovations, idiosyncratic)
    ridge = fit.dense.ridge
    prior_variance = ridge.prior_sd**2
    dense = abs((innovations * errors.columns) @ prior_variance[:, :, None])
    own_variance = (prior_variance * ridge.retention)[:, None, : errors.placebos.shape[2]]
    placebos = xp.maximum(dense - errors.placebos**2 * own_variance, 0)
    sparse = (errors.sparse_terms @ fit.sparse.covariance * errors.sparse_terms).sum(axis=2)
    return idiosyncratic[:, :, None] + placebos, idiosyncratic + dense[:, :, 0] + abs(sparse)


def predict_units(cohort: Cohort, fit: ModelFit) -> Predictions:
    """Forecast the members and the placebos under each draw of `fit`."""
    xp = get_namespace(cohort, fit.log_prior)
    rows = find_span(cohort.post_treatment)
    weights = make_equal_weights(cohort.exposure, cohort.Y)[rows]
    innovations = density.select_post_treatment(cohort, fit)
    innovations = xp.concatenate([innovations, (weights @ innovations)[:, None]], axis=1)
    errors = density.compute_errors(cohort, fit, innovations)
    gains = tree_take(fit.dense.gains, rows)
    half_covariance = filtering.compute_half_covariance(gains, weights[:, None])[:, :, 0]
    idiosyncratic = xp.concatenate([gains.variance, 2 * (weights @ half_covariance)[None]]).T
    placebo_ratio, member_ratio = compute_relative_variances(
        fit, innovations, errors, idiosyncratic
    )
    unit_variance, member_variance = estimate_innovation_variances(cohort, fit)

    period_errors = errors.placebos[:, :-1]
    losses = density.compute_placebo_losses(cohort, fit, period_errors)
    other_losses = losses.sum(axis=1, keepdims=True) - losses
    own_terms = density.temper_log_likelihood(cohort, fit, fit.log_likelihood)
    scale = xp.exp(fit.dense.log_scale)
    return Predictions(
        log_density=density.combine_log_density(cohort, fit, losses),
        placebo_log_density=fit.log_prior[:, None] - other_losses + own_terms,
        members=Moments(
            errors.members * scale[:, None, cohort.members],
            member_ratio[:, :, None] * member_variance[:, None],
        ),
        placebo_averages=Moments(
            errors.placebos[:, -1] * scale, placebo_ratio[:, -1] * unit_variance
        ),
    )


def average_moments(moments: Moments, weights: Array) -> Moments:
    """Return the mean and the squared scale of the mixture over the first axis.

    The scale takes the geometric mean of the variances, since the Student t that represents the
    mixture has its own heavy tails. `weights` broadcasts with `moments`.
    """
    xp = get_namespace(moments, weights)
    mean = (weights * moments.error).sum(axis=0)
    within = xp.exp((weights * xp.log(moments.variance)).sum(axis=0))
    return Moments(mean, within + (weights * (moments.error - mean[None]) ** 2).sum(axis=0))
