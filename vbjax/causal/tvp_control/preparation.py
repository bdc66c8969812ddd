"""The construction of a `Cohort`, with the latent variables that are fitted at the prior median.

The outliers, the seasonal period and the nearest donors depend little on the hyperparameters.
Fitting them once leaves a smooth density in a few dimensions.
"""

from collections.abc import Sequence

from jaxtyping import Bool, Int

from vbjax.backend.indexing import find_span, set_at
from vbjax.backend.namespace import get_namespace, is_eager
from vbjax.causal.inference.placebo import find_eligible_donors
from vbjax.causal.masked_statistics import compute_differences, masked_mean, masked_median
from vbjax.causal.standardization import StandardizedPanel
from vbjax.causal.treatment_assignment import TreatmentMasks
from vbjax.causal.tvp_control import filtering, seasonality
from vbjax.causal.tvp_control.cohort import NORMAL_KURTOSIS, Cohort, UnitValues, shrink_logarithms
from vbjax.causal.tvp_control.config import (
    CONFIG,
    HYPERPARAMETER_COUNT,
    Draws,
    constrain_hyperparameters,
)
from vbjax.causal.tvp_control.dense_weights import DenseFit, fit_dense_weights
from vbjax.causal.tvp_control.outliers import estimate_outliers
from vbjax.typing import Array, Flag, Panel, PeriodMask, Series

# The prior sd of a shared covariate's effect per sd, in innovation sds. It is nearly flat.
COVARIATE_SD = 10.0


def _describe_units(
    Y: Panel, training: PeriodMask, masks: TreatmentMasks
) -> tuple[Array, Array, Array]:
    """Return the `difference_variance`, `variation` and `kurtosis` of a `Cohort`.

    A single training row has no differences, so the donors' later ones then serve all units.
    """
    xp = get_namespace(Y, training)
    tiny = xp.finfo(Y.dtype).eps ** 2
    has_differences = training.sum() > 1
    is_measured = masks.donors | (masks.cohort & has_differences)
    rows = xp.where(has_differences, training, masks.periods)
    differences, difference_mask = compute_differences(Y, rows)
    variance = masked_mean(difference_mask, differences**2)
    # A spike makes two large differences. A member's own is no evidence of heavy tails.
    squares = xp.sort(differences**2, axis=0)
    is_trimmed = (xp.arange(len(squares)) >= len(squares) - 2)[:, None] & masks.cohort[None]
    squares = xp.where(is_trimmed, 0, squares)
    counts = xp.maximum(difference_mask.sum(dtype=Y.dtype) - is_trimmed.sum(0, dtype=Y.dtype), 1)
    kurtoses = ((squares / (squares.sum(axis=0) / counts + tiny)[None]) ** 2).sum(axis=0) / counts
    variance = xp.where(has_differences, variance, masked_mean(masks.donors, variance))
    variation = xp.where(masks.donors | masks.cohort, (variance + tiny**1.5) / (variance + tiny), 0)
    kurtosis = masked_median(is_measured & (variation > variation.max() / 2), kurtoses)
    return variance + tiny, variation, xp.maximum(kurtosis, NORMAL_KURTOSIS)


def _set_log_level(cohort: Cohort, is_log: Flag) -> Cohort:
    """Return the cohort with the magnitude of each unit's recent outcomes and changes.

    The magnitudes of logarithms are equal, since their location is arbitrary.
    """
    xp, variance = get_namespace(cohort), cohort.difference_variance
    lag = cohort.training.sum(dtype=variance.dtype) - cohort.training.cumsum(dtype=variance.dtype)
    kernel = xp.where(cohort.training, CONFIG.level_memory**lag, 0)
    squared_level = kernel @ cohort.Y**2 / kernel.sum() + variance
    shares = cohort.unit_shares
    noise_share = (variance / squared_level) @ shares
    sampling_variance = 2 * noise_share * cohort.variance_noise / cohort.innovation_count
    log_level = shrink_logarithms(xp.log(squared_level) / 2, shares, sampling_variance)
    log_level = cohort.variation * (log_level - log_level @ shares)
    return cohort._replace(log_level=xp.where(is_log, 0, log_level))


def _build_regressors(
    panel: StandardizedPanel, clock: Series, periods: Sequence[float], reserved_count: int
) -> tuple[Array, Array, Array]:
    """Return the shared covariates and Fourier terms, their prior sds, and which are seasonal.

    The last `reserved_count` are zero, for the terms of a period that is found later.
    """
    xp = get_namespace(panel, clock)
    regressors = [panel.shared_covariates]
    sds = [COVARIATE_SD * (abs(panel.shared_covariates).max(axis=0) > 0).astype(clock.dtype)]
    for period in periods:
        terms = seasonality.build_fourier_terms(clock, period, seasonality.count_harmonics(period))
        regressors.append(terms.regressors)
        sds.append(terms.sd)
    sd = xp.concatenate(sds)
    is_seasonal = xp.arange(len(sd)) >= len(sds[0])
    padding = (0, reserved_count)
    padded = xp.pad(xp.concatenate(regressors, axis=1), ((0, 0), padding))
    return padded, xp.pad(sd, padding), xp.pad(is_seasonal, padding)


def _compute_shock_factors(cohort: Cohort) -> UnitValues:
    """Return how much more each donor departs from the median donor after treatment than before."""
    xp = get_namespace(cohort)
    eps = xp.finfo(cohort.Y.dtype).eps
    Z = cohort.Y * xp.exp(-cohort.log_level)[None]
    Z = Z - masked_mean(cohort.training, Z)[None]
    pool = cohort.donors | ~cohort.donors.any()
    lower, upper = (sign * masked_median(pool, sign * Z.T) for sign in (-1, 1))
    squares = (Z - (lower + upper)[:, None] / 2) ** 2
    before = masked_mean(cohort.training, squares)
    after = masked_mean(cohort.post_treatment, squares)
    floor = eps * masked_mean(cohort.training, Z**2) @ cohort.unit_shares + eps**2
    ratio = (after + floor) / (before + masked_median(pool, before) + floor)
    return xp.where(cohort.donors, (3 + ratio / masked_median(pool, ratio)) / 4, 1)


def _compute_residuals(cohort: Cohort, fit: DenseFit, rows: Array) -> Array:
    """Return each unit's residuals in `rows`, given the other donors and the shared regressors."""
    xp = get_namespace(cohort, rows)
    ridge = fit.ridge
    padded = xp.pad(rows, ((0, 0), (0, ridge.retention.shape[1] - rows.shape[1])))[None]
    return ((padded - ridge.predict(padded))[0] / ridge.retention)[:, : len(cohort.donors)]


def _add_detected_seasonality(cohort: Cohort, fit: DenseFit, clock: Series) -> Cohort:
    xp = get_namespace(cohort, clock)
    _, is_fitted = filtering.split_training_rows(cohort.training, cohort.Y)
    residuals = _compute_residuals(cohort, fit, fit.innovations[0])[:, cohort.members]
    terms = seasonality.find_seasonal_terms(
        clock, residuals / xp.sqrt(fit.gains.variance), is_fitted, cohort.member_shares
    )
    known = slice(-len(terms.sd))
    return cohort._replace(
        regressors=xp.concatenate([cohort.regressors[:, known], terms.regressors], axis=1),
        regressor_sd=xp.concatenate([cohort.regressor_sd[known], terms.sd]),
    )


def _estimate_robust_sds(cohort: Cohort, fit: DenseFit) -> UnitValues:
    """Return the units' innovation sds, which count only the outliers that most units have."""
    xp = get_namespace(cohort)
    floor = xp.finfo(cohort.Y.dtype).eps ** 0.75
    whitened = fit.ridge.rows[0, : -fit.prior_ridge.rows.shape[1]]
    residuals = _compute_residuals(cohort, fit, whitened)
    mean_absolute = abs(residuals).sum(axis=0) / cohort.innovation_count + floor
    rms = xp.sqrt((residuals**2).sum(axis=0) / cohort.innovation_count + floor**2)
    typical_ratio = masked_median(
        cohort.variation > cohort.variation.max() / 2, rms / mean_absolute
    )
    sampling_variance = cohort.variance_noise / cohort.innovation_count
    log_sd = shrink_logarithms(xp.log(mean_absolute), cohort.unit_shares, sampling_variance)
    pooled = log_sd @ cohort.unit_shares
    tail_factor = xp.sqrt(cohort.kurtosis_ratio)
    return tail_factor * typical_ratio * xp.exp(pooled + cohort.variation * (log_sd - pooled))


def _remove_spikes(cohort: Cohort, draws: Draws, fit: DenseFit) -> Cohort:
    """Return the cohort without its spikes before treatment, and with its `outlier_variance`."""
    xp = get_namespace(cohort, draws)
    scale = xp.exp(fit.log_scale[0])
    regressors = cohort.drop_unused_regressors().regressors
    levels = xp.concatenate([cohort.Y / scale[None], regressors], axis=1)
    sd = _estimate_robust_sds(cohort, fit)
    rows = find_span(~cohort.post_treatment)
    residuals = _compute_residuals(cohort, fit, levels[rows]) / sd[None]
    dynamics = filtering.build_dynamics(
        draws, xp.where(cohort.post_treatment, 0, cohort.elapsed)[rows]
    )
    # A first column of zeros gives the level's variance without outliers or missing outcomes.
    residuals = xp.pad(residuals, ((0, 0), (1, 0)))
    observed = xp.pad(cohort.observed > 0, ((0, 0), (1, 0)), constant_values=True)
    observed = observed & cohort.training[:, None]
    outliers = estimate_outliers(dynamics, residuals, observed[rows])
    spikes = set_at(xp.zeros_like(cohort.Y), rows, outliers.spikes[:, 1:])
    added_variance = abs(outliers.level_variance[1:] - outliers.level_variance[0])
    return cohort._replace(
        Y=cohort.Y - spikes * (sd * scale)[None],
        outlier_variance=added_variance * (sd * scale) ** 2,
    )


def _select_neighbors(cohort: Cohort, innovations: Panel) -> Cohort:
    """Return the cohort with the donors whose `innovations` correlate most with the members'.

    The similarity falls to zero at the first donor that is left out, so it is continuous.
    """
    xp = get_namespace(cohort, innovations)
    eps = xp.finfo(innovations.dtype).eps
    rows = find_span(cohort.training)
    deviations = innovations - (innovations @ cohort.donor_shares)[:, None]
    deviations = xp.where(cohort.training[:, None], deviations, 0)[rows]
    floor = eps**0.5 * (innovations**2).T @ cohort.training.astype(innovations.dtype) + eps**2
    directions = deviations / xp.sqrt((deviations**2).sum(axis=0) + floor)[None]
    correlation = directions[:, cohort.members] @ cohort.member_shares @ directions
    scores = xp.where(cohort.donors, 1 + correlation / 2, 0)
    count = len(cohort.neighbors)
    order = xp.argsort(-scores)
    neighbors = order[:count]
    margins = scores[neighbors] - scores[order[count]]
    margins = margins / (margins[:1] + eps**0.25)
    shock_sd = xp.sqrt(xp.maximum(cohort.shock_factors[neighbors], 1))
    return cohort._replace(neighbors=neighbors, similarity=margins * (2 - margins) / shock_sd)


def build_cohort(
    panel: StandardizedPanel,
    masks: TreatmentMasks,
    members: Int[Array, " member"],
    training: Bool[Array, "member time"],
    seasonal_periods: Sequence[float],
    detects_period: bool,
) -> Cohort:
    """Return the cohort of `masks`, from a `panel` whose missing outcomes are imputed.

    `training` marks the observed pre-treatment rows of `members`, and no row of a padding entry.
    If `detects_period`, a period that is found in the data joins `seasonal_periods`.
    """
    xp = get_namespace(panel, masks, members)
    dtype = panel.Y.dtype
    units = masks.donors | masks.cohort
    is_treated = masks.post_treatment[:, None] & masks.cohort[None]
    is_used = masks.periods[:, None] & units[None] & ~is_treated
    Y = xp.where(is_used, panel.Y + panel.location, 0)
    period_numbers = xp.asarray(panel.period_numbers)
    clock = (period_numbers - period_numbers[masks.periods.argmax()]).astype(dtype)
    last_time = xp.where(masks.pre_treatment, clock, 0).max()
    latest_times = xp.maximum.accumulate(xp.where(masks.periods, clock, 0))
    fitted_rows = training.any(axis=0)
    variance, variation, kurtosis = _describe_units(Y, fitted_rows, masks)
    reserved_count = seasonality.count_detected_terms(len(Y)) if detects_period else 0
    regressors, regressor_sd, is_seasonal = _build_regressors(
        panel, clock, seasonal_periods, reserved_count
    )
    neighbor_count = min(CONFIG.neighbor_count, len(units) - 1)
    cohort = Cohort(
        Y=Y,
        observed=(panel.untreated & is_used).astype(dtype),
        donors=masks.donors,
        members=members,
        member_mask=training.any(axis=1),
        training=fitted_rows,
        post_treatment=masks.post_treatment,
        exposure=masks.exposure,
        elapsed=xp.diff(latest_times, prepend=latest_times[:1]),
        age=xp.clip(1 - clock / xp.maximum(last_time, 1), 0, 1),
        log_level=xp.zeros_like(variation),
        variation=variation,
        difference_variance=variance,
        kurtosis=kurtosis,
        placebo_weights=xp.where(find_eligible_donors(panel.untreated, masks), variation, 0),
        shock_factors=xp.ones_like(variation),
        outlier_variance=xp.zeros_like(variation),
        regressors=regressors,
        regressor_sd=regressor_sd,
        is_seasonal=is_seasonal,
        neighbors=xp.arange(neighbor_count),
        similarity=xp.zeros(neighbor_count, dtype),
    )
    cohort = _set_log_level(cohort, panel.is_log)
    cohort = cohort._replace(shock_factors=_compute_shock_factors(cohort))

    # The weights of this pilot fit are shrunk more, so that they cannot absorb an outlier.
    draws = constrain_hyperparameters(xp.zeros((1, HYPERPARAMETER_COUNT), dtype))
    zero, one = xp.arange(2, dtype=dtype)[:, None]
    draws = draws._replace(
        transition_variance=zero,
        weight_drift=zero,
        seasonal_variance=one,
        weight_precision=CONFIG.pilot_weight_precision * one,
        level_precision=zero,
        momentum_precision=zero,
    )
    fit = fit_dense_weights(cohort.drop_unused_regressors(), draws)
    if detects_period:
        cohort = _add_detected_seasonality(cohort, fit, clock)
        if not is_eager(xp) or cohort.regressor_sd[-reserved_count:].any():
            fit = fit_dense_weights(cohort.drop_unused_regressors(), draws)
    cohort = _remove_spikes(cohort, draws, fit)
    cohort = _set_log_level(cohort, panel.is_log)
    Z = cohort.Y * xp.exp(-fit.log_scale)
    innovations = filtering.compute_innovations(fit.filters, Z[None], fitted_rows)[0]
    return _select_neighbors(cohort, innovations / xp.sqrt(fit.gains.variance))
