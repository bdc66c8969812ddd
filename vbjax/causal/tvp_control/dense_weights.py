"""The regression of every unit on all donors, after one Kalman filter has whitened the panel.

The columns of the whitened panel are the units, the shared regressors, and the sparse terms.
"""

from typing import NamedTuple

from jaxtyping import Float

from vbjax.backend.indexing import find_span
from vbjax.backend.namespace import get_namespace
from vbjax.causal.masked_statistics import make_equal_weights
from vbjax.causal.tvp_control import filtering
from vbjax.causal.tvp_control.cohort import Cohort, shrink_logarithms
from vbjax.causal.tvp_control.config import CONFIG, Draws
from vbjax.causal.tvp_control.regression import Ridge, Rows, fit_ridge
from vbjax.typing import Array

DrawsByUnit = Float[Array, "draw unit"]


class DenseFit(NamedTuple):
    """The posterior of the dense weights, for each draw of the hyperparameters.

    Attributes
    ----------
    log_scale
        The logarithm of each unit's divisor.
    transition
        The fraction of the change in the sparse weights that is still to come in each row.
    innovations
        Each column's forecast errors under the idiosyncratic model.
    log_determinant
        That of the idiosyncratic covariance of the training rows.
    log_variance
        That of a typical unit's innovations, net of their mean over the units.
    prior_weights
        The prior mean of the members' dense weights.
    prior_ridge, ridge
        The regressions on the pseudo-observations of the prior, and on the whitened training rows
        followed by those.
    """

    log_scale: DrawsByUnit
    transition: Float[Array, "time draw"]
    gains: filtering.Gains
    filters: filtering.BlockFilters
    innovations: Float[Array, "draw time column"]
    log_determinant: Float[Array, " draw"]
    log_variance: Float[Array, " draw"]
    prior_weights: DrawsByUnit
    prior_ridge: Ridge
    ridge: Ridge


def _compute_transition(cohort: Cohort, draws: Draws) -> Float[Array, "time draw"]:
    """Return a logistic curve in time that falls from 1 in the first row to 0 at treatment."""
    xp = get_namespace(cohort, draws)
    ages = xp.concatenate([xp.arange(2, dtype=cohort.age.dtype), cohort.age])[:, None]
    curve = xp.tanh((ages - draws.transition_age[None]) / (2 * draws.transition_width[None]))
    return (curve[2:] - curve[:1]) / (curve[1:2] - curve[:1])


def _filter_columns(
    cohort: Cohort, filters: filtering.BlockFilters, inverse_scale: DrawsByUnit, transition: Array
) -> tuple[Rows, Rows, Rows]:
    """Return the innovations of the scaled units, the regressors and the neighbours' changes."""
    xp = get_namespace(cohort, filters)
    donor_mean = inverse_scale * cohort.donor_shares[None] @ cohort.Y.T
    neighbors = cohort.Y[None, :, cohort.neighbors] * inverse_scale[:, None, cohort.neighbors]
    changes = transition.T[:, :, None] * (neighbors - donor_mean[:, :, None])
    shared = xp.concatenate([cohort.Y, cohort.regressors], axis=1)[None]
    shared, changes = (
        filtering.compute_innovations(filters, series, cohort.training)
        for series in (shared, changes)
    )
    units, regressors = xp.split(shared, [len(cohort.donors)], axis=2)
    return units * inverse_scale[:, None], regressors, changes


def _compute_weight_precisions(
    cohort: Cohort, draws: Draws, units: Rows, variance: Array
) -> tuple[DrawsByUnit, Float[Array, " draw"], Float[Array, " draw"]]:
    """Return the prior precisions of the dense weights, a typical one, and `log_variance`.

    A donor's is proportional to its idiosyncratic variance. Its variance after treatment has an
    inverse-gamma prior around that before, so a donor with a shock loses its weight.
    """
    xp = get_namespace(cohort, draws, units)
    dtype = units.dtype
    eps = xp.finfo(dtype).eps

    def compute_log_variances(periods: Array, shares: Array) -> Array:
        rows = find_span(periods)
        weights = (make_equal_weights(periods, units)[:, None] / variance)[rows].T[:, None]
        selected = units[:, rows]
        common = (selected @ shares)[:, :, None]
        squares = weights @ (selected - common) ** 2 + eps**0.5 * (weights @ common**2)
        # Imputed outcomes add almost nothing to the squares.
        observed_count = xp.maximum(periods.astype(dtype) @ cohort.observed, 1)
        return xp.log(squares[:, 0] * (periods.sum(dtype=dtype) / observed_count)[None] + eps**2)

    sampling_variance = cohort.variance_noise / cohort.innovation_count
    before = compute_log_variances(cohort.training, cohort.equal_shares)
    before = shrink_logarithms(before, cohort.equal_shares, sampling_variance)
    after = compute_log_variances(cohort.post_treatment, cohort.donor_shares)
    post_count = cohort.post_treatment.sum(dtype=dtype)
    donor_shares = make_equal_weights(cohort.donors, units)
    before = xp.where(cohort.has_innovations, before, (after @ donor_shares)[:, None])
    log_ratio = shrink_logarithms(after - before, donor_shares, cohort.variance_noise / post_count)
    log_ratio = log_ratio - (log_ratio @ cohort.donor_shares)[:, None]
    shock_factors = (CONFIG.shock_df + xp.exp(log_ratio)) / (CONFIG.shock_df + 1)
    # This factor keeps the posterior of `weight_precision` alike across panels of different sizes.
    size_factor = xp.sqrt(xp.maximum(cohort.donors.sum(dtype=dtype), 1) * cohort.innovation_count)
    precision = size_factor * draws.weight_precision
    log_variance = before @ cohort.equal_shares
    precisions = precision[:, None] * xp.exp(before) * shock_factors
    return precisions, precision * xp.exp(log_variance), log_variance


def _build_prior_rows(cohort: Cohort, draws: Draws, inverse_scale: DrawsByUnit) -> Rows:
    """Return the features that the dense weights should reproduce: 1, the level, and momentum.

    Equivalently, the donors' later outcomes are regressed across units on these features.
    """
    xp = get_namespace(cohort, draws)
    dtype = cohort.Y.dtype
    eps = xp.finfo(dtype).eps
    lag = cohort.training.sum(dtype=dtype) - cohort.training.cumsum(dtype=dtype)
    memories = xp.asarray(CONFIG.momentum_memories, dtype)
    kernels = xp.where(cohort.training[None], memories[:, None] ** lag[None], 0)
    averages = kernels / kernels.sum(axis=1, keepdims=True) @ cohort.Y
    features = xp.concatenate([averages[:1], xp.diff(averages, axis=0)])
    features = features[None] * inverse_scale[:, None]
    deviations = features - (features @ cohort.equal_shares)[:, :, None]
    variance = (deviations**2 + eps * features**2) @ cohort.equal_shares + eps**2
    scores = deviations / xp.sqrt(variance)[:, :, None]
    momentum_precisions = [draws.momentum_precision] * (len(memories) - 1)
    precisions = xp.stack([draws.sum_precision, draws.level_precision, *momentum_precisions], 1)
    rows = xp.concatenate([xp.ones_like(scores[:, :1]), scores], axis=1)
    return rows * xp.sqrt(precisions)[:, :, None]


def fit_dense_weights(cohort: Cohort, draws: Draws) -> DenseFit:
    """Whiten the panel, and regress every column on the donors and the shared regressors."""
    xp = get_namespace(cohort, draws)
    log_scale = draws.scale_power[:, None] * cohort.log_level[None]
    inverse_scale = xp.exp(-log_scale)
    transition = _compute_transition(cohort, draws)
    extra_noise = 4 * transition * (1 - transition) * draws.transition_variance[None]
    dynamics = filtering.build_dynamics(draws, cohort.elapsed, extra_noise)
    gains = filtering.compute_gains(dynamics, cohort.training)
    filters = filtering.build_block_filters(gains)
    units, regressors, changes = _filter_columns(cohort, filters, inverse_scale, transition)

    # The weights at treatment differ from earlier ones, which adds variance to older innovations.
    _, is_fitted = filtering.split_training_rows(cohort.training, cohort.Y)
    log_drift = xp.log1p(cohort.age[:, None] * draws.weight_drift[None])
    log_drift = log_drift - (is_fitted @ log_drift)[None] / cohort.innovation_count
    variance = gains.variance * xp.exp(log_drift)

    precision, typical_precision, log_variance = _compute_weight_precisions(
        cohort, draws, units, variance
    )
    weight_sd = cohort.donors.astype(units.dtype)[None] / xp.sqrt(precision)
    prior_rows = _build_prior_rows(cohort, draws, inverse_scale)
    prior_rows = prior_rows * xp.sqrt(typical_precision)[:, None, None]
    prior_ridge = fit_ridge(prior_rows, weight_sd)
    member_residuals = prior_ridge.residuals[:, :, cohort.members] @ cohort.member_shares
    prior_weights = weight_sd**2 * (member_residuals[:, None] @ prior_rows)[:, 0]

    prior_mean = units @ prior_weights[:, :, None]
    deviations = units[:, :, cohort.neighbors] - prior_mean
    innovations = xp.concatenate([units, regressors, prior_mean, deviations, changes], axis=2)
    seasonal_sd = xp.where(cohort.is_seasonal[None], xp.sqrt(draws.seasonal_variance)[:, None], 1)
    prior_sd = xp.concatenate([weight_sd, seasonal_sd * cohort.regressor_sd[None]], axis=1)

    def pad_columns(values: Array) -> Array:
        zeros = xp.zeros((*values.shape[:-1], innovations.shape[2] - values.shape[-1]), units.dtype)
        return xp.concatenate([values, zeros], axis=-1)

    training = find_span(cohort.training)
    whitener = (is_fitted[:, None] / xp.sqrt(variance))[training].T
    whitened = innovations[:, training] * whitener[:, :, None]
    rows = xp.concatenate([whitened, pad_columns(prior_rows)], axis=1)
    return DenseFit(
        log_scale=log_scale,
        transition=transition,
        gains=gains,
        filters=filters,
        innovations=innovations,
        log_determinant=is_fitted @ xp.log(variance),
        log_variance=log_variance,
        prior_weights=prior_weights,
        prior_ridge=prior_ridge,
        ridge=fit_ridge(rows, pad_columns(prior_sd)),
    )
