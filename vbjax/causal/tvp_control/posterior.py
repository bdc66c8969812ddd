"""The calibrated forecast of one cohort, from weighted draws of its hyperparameters."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from vbjax.backend.control_flow import map_chunks, map_items
from vbjax.backend.devices import choose_by_device
from vbjax.backend.indexing import find_span, set_at, tree_take
from vbjax.backend.namespace import get_namespace, is_eager
from vbjax.backend.parallel import parallel_map
from vbjax.backend.reductions import normalize_log_weights
from vbjax.causal.masked_statistics import make_equal_weights
from vbjax.causal.tvp_control import calibration, density, filtering, prediction
from vbjax.causal.tvp_control.cohort import Cohort
from vbjax.causal.tvp_control.config import CONFIG, StandardizedDraws
from vbjax.causal.tvp_control.prediction import Moments
from vbjax.typing import Array, Scalar, Series

# Draws are processed in chunks of about this many cells, but a filter step should have at least
# MIN_STEP_CELLS, or the interpreter's overhead dominates it.
CHUNK_CELLS = 2**19
MIN_STEP_CELLS = 2**10
# Pre-treatment errors are independent. They share this many paths, so that memory stays linear.
PRE_TREATMENT_PATHS = 16


class CohortForecast(NamedTuple):
    """The members' forecasts, in the units of `Cohort.Y`.

    Attributes
    ----------
    mean
        Before treatment, each period is predicted from the earlier ones.
    errors, df
        As in `Forecast`.
    average
        The mean and the variance of the post-treatment average, before calibration.
    weights, weight_changes, transition
        The weights are `weights + transition * weight_changes`, in the scaled units `z`.
    log_scale
        The logarithm of each unit's divisor in `z`.
    """

    mean: Float[Array, "member time"]
    errors: Float[Array, "member path time"]
    df: Scalar
    average: Moments
    weights: Float[Array, "member unit"]
    weight_changes: Float[Array, "member unit"]
    transition: Series
    log_scale: Float[Array, " unit"]


def map_draws[Output](
    function: Callable[[StandardizedDraws], Output], cohort: Cohort, draws: StandardizedDraws
) -> Output:
    """Apply a batched `function` to chunks of `draws`, in threads if they are concrete."""
    xp = get_namespace(cohort, draws)
    column_count = len(cohort.donors) + len(cohort.regressor_sd) + 2 * len(cohort.neighbors)
    cell_count = len(cohort.Y) * column_count
    if not is_eager(xp):
        # On a CPU every call then has a batch of one, so XLA compiles their kernels only once.
        return map_chunks(xp, function, draws, choose_by_device(cpu=2**62, accelerator=cell_count))
    max_size = max(CHUNK_CELLS // cell_count, MIN_STEP_CELLS // column_count, 1)
    is_large = len(draws) * cell_count > CHUNK_CELLS
    chunk_count = 2 * math.ceil(len(draws) / (2 * max_size))
    return parallel_map(
        lambda indices: function(draws[indices]),
        len(draws),
        math.ceil(len(draws) / chunk_count),
        threads=is_large,
    )


def _compute_time_placebos(cohort: Cohort, point: StandardizedDraws) -> tuple[Array, Array]:
    """Return the members' squared standardised errors at earlier dates, and their weights.

    The errors have the shape (statistic, placebo), for the average and for single periods.
    """
    xp = get_namespace(cohort, point)

    def compute_ratios(block_count: Array) -> tuple[Array, Array]:
        backdated, weight = calibration.backdate_cohort(cohort, block_count)
        fit = density.fit_model(backdated, point)
        error, variance = tree_take(prediction.predict_units(backdated, fit).members, 0)
        rows = find_span(backdated.post_treatment)
        row_weights = make_equal_weights(backdated.exposure, error)[rows]
        observed_share = row_weights @ cohort.observed[rows, cohort.members]
        periods = row_weights @ error[:-1] ** 2 / (row_weights @ variance[:-1])
        ratios = xp.stack([error[-1] ** 2 / variance[-1], periods], axis=1)
        return xp.where(weight > 0, ratios, 1), weight * observed_share * cohort.member_shares

    block_counts = xp.arange(1, CONFIG.time_placebo_count + 1)
    ratios, weights = map_items(xp, compute_ratios, block_counts, CHUNK_CELLS**2)
    return ratios.reshape(-1, 2).T, weights.ravel()


def compute_covariance(
    cohort: Cohort, fit: density.ModelFit, errors: density.Errors
) -> Float[Array, "row row"]:
    """Return the covariance of a member's post-treatment errors, over its innovation variance.

    It only shapes their correlation, and omits the uncertainty of the sparse weights.
    """
    xp = get_namespace(cohort, errors)
    rows = find_span(cohort.post_treatment)
    selector = xp.diag(cohort.post_treatment.astype(cohort.Y.dtype)[rows])
    half = filtering.compute_half_covariance(tree_take(fit.dense.gains, rows), selector)[:, 0]
    ridge = fit.dense.ridge
    # As a sum of outer products, the weights' part stays positive definite under rounding.
    prior_paths = errors.columns[0, rows] * ridge.prior_sd
    data_paths = prior_paths @ (ridge.rows[0] * ridge.prior_sd).T
    return half + half.T + prior_paths @ prior_paths.T + data_paths @ data_paths.T


def _calibrate_errors(
    cohort: Cohort,
    point: StandardizedDraws,
    fit: density.ModelFit,
    errors: density.Errors,
    average_ratios: Float[Array, " unit"],
    average_variance: Float[Array, " member"],
) -> tuple[Float[Array, "member path row"], Scalar]:
    """Return the members' post-treatment error paths, and the total weight of the placebos.

    `fit` and `errors` are at the hyperparameters `point`. `average_ratios` are the placebos'
    squared standardised average errors, and `average_variance` is the members' before calibration.
    """
    xp, dense = get_namespace(cohort, point), fit.dense
    rows = find_span(cohort.post_treatment)
    row_weights = make_equal_weights(cohort.exposure, cohort.Y)[rows]
    unit_variance, member_variance = prediction.estimate_innovation_variances(cohort, fit)
    placebo_ratio, member_ratio = prediction.compute_relative_variances(
        fit, dense.innovations, errors, dense.gains.variance.T
    )
    placebo_sd = xp.sqrt(placebo_ratio[0, rows] * unit_variance) * xp.exp(-dense.log_scale)
    scores = errors.placebos[0, rows] / placebo_sd
    space_ratios = xp.stack([average_ratios, row_weights @ scores**2])
    time_ratios, time_weights = _compute_time_placebos(cohort, point)
    counts = xp.concatenate([cohort.placebo_weights, time_weights])
    average_factor, period_factor = calibration.estimate_variance_factors(
        xp.concatenate([space_ratios, time_ratios], axis=1), counts
    )
    is_used = cohort.post_treatment[rows]
    covariance = calibration.update_error_covariance(
        compute_covariance(cohort, fit, errors),
        is_used,
        period_factor,
        scores.T,
        cohort.placebo_weights,
    )
    paths = calibration.build_error_paths(
        covariance,
        is_used,
        row_weights,
        xp.sqrt(member_ratio[0, rows, None] * member_variance),
        average_factor * average_variance,
        cohort.member_shares,
    )
    return paths, counts.sum()


def compute_weights(cohort: Cohort, fit: density.ModelFit) -> tuple[Array, Array]:
    """Return the posterior means of the members' weights at treatment, and of their changes."""
    xp = get_namespace(cohort, fit.log_prior)
    ridge, coefficients = fit.dense.ridge, fit.sparse.mean[0]
    unit_count, neighbor_count = len(cohort.donors), len(cohort.neighbors)
    sparse_residuals = density.select_sparse_terms(cohort, ridge.residuals)[0]
    residuals = ridge.residuals[0][:, cohort.members] - sparse_residuals @ coefficients
    weighted_rows = (ridge.rows[0] * ridge.prior_sd**2)[:, :unit_count]
    indicators = (cohort.neighbors[:, None] == xp.arange(unit_count)[None]).astype(cohort.Y.dtype)
    prior_weights = fit.dense.prior_weights
    # Each weight is a combination of the training rows, of the prior mean and of the neighbours.
    basis = xp.concatenate([weighted_rows, prior_weights, indicators - prior_weights])
    static, changes = xp.split(coefficients, [1 + neighbor_count])
    weights = xp.concatenate([residuals, static]).T @ basis
    return weights, changes.T @ (indicators - cohort.donor_shares[None])


def _compute_last_period_effect(cohort: Cohort, filters: filtering.BlockFilters) -> Series:
    """Return the change in each forecast per unit change in the last training outcome."""
    xp = get_namespace(cohort, filters)
    is_last = cohort.training & (cohort.training.cumsum() == cohort.training.sum())
    impulse = is_last.astype(cohort.Y.dtype)[None, :, None]
    innovations = filtering.compute_innovations(filters, impulse, cohort.training)[0, :, 0]
    return xp.where(cohort.post_treatment, -innovations, 0)


def forecast_cohort(
    cohort: Cohort, draws: StandardizedDraws, log_proposal: Array | None, path_count: int
) -> CohortForecast:
    """Average the forecasts over `draws`, and calibrate their errors on the placebos.

    `log_proposal` is the log density from which `draws` come, or None if that is the posterior.
    `path_count`, at least the number of post-treatment rows, gives all cohorts the same shapes.
    The weights and the pre-treatment fit are those at the posterior mean of the hyperparameters.
    """
    xp = get_namespace(cohort, draws)
    cohort = cohort.drop_unused_regressors()
    dtype, period_count = cohort.Y.dtype, len(cohort.Y)
    predictions = map_draws(
        lambda chunk: prediction.predict_units(cohort, density.fit_model(cohort, chunk)),
        cohort,
        draws,
    )
    log_proposal = predictions.log_density if log_proposal is None else log_proposal
    weights = normalize_log_weights(predictions.log_density - log_proposal)
    error, variance = prediction.average_moments(predictions.members, weights[:, None, None])
    averages = tree_take(predictions.members, (slice(None), -1))
    average_variance = weights @ (averages.variance + (averages.error - error[-1:]) ** 2)

    point = (weights @ draws)[None]
    placebo_weights = normalize_log_weights(predictions.placebo_log_density - log_proposal[:, None])
    placebos = prediction.average_moments(predictions.placebo_averages, placebo_weights)
    fit = density.fit_model(cohort, point)
    point_errors = density.compute_errors(cohort, fit, fit.dense.innovations)
    rows = find_span(cohort.post_treatment)
    post_paths, placebo_count = _calibrate_errors(
        cohort, point, fit, point_errors, placebos.error**2 / placebos.variance, variance[-1]
    )
    member_variance = prediction.estimate_innovation_variances(cohort, fit)[1]
    pre_sd = xp.sqrt(fit.dense.gains.variance * member_variance).T
    path_index = cohort.training.cumsum() % PRE_TREATMENT_PATHS
    is_pre_path = (
        path_index[None] == xp.arange(PRE_TREATMENT_PATHS)[:, None]
    ) & ~cohort.post_treatment[None]
    outlier_sd = xp.sqrt(cohort.outlier_variance[cohort.members] + np.finfo(dtype).eps ** 2)
    outlier_paths = xp.outer(outlier_sd, _compute_last_period_effect(cohort, fit.dense.filters))
    shape = (len(cohort.members), path_count, period_count)
    errors = xp.concatenate(
        [
            is_pre_path.astype(dtype)[None] * pre_sd[:, None],
            outlier_paths[:, None],
            set_at(
                xp.zeros(shape, dtype),
                (slice(None), slice(-post_paths.shape[1], None), rows),
                post_paths,
            ),
        ],
        axis=1,
    )

    point_error = point_errors.members[0] * xp.exp(fit.dense.log_scale[:, cohort.members])
    post_error = set_at(xp.zeros_like(point_error), rows, error[:-1])
    residuals = xp.where(cohort.post_treatment[:, None], post_error, point_error)
    donor_weights, weight_changes = compute_weights(cohort, fit)
    return CohortForecast(
        mean=(cohort.Y[:, cohort.members] - residuals).T,
        errors=errors,
        df=placebo_count + xp.minimum(CONFIG.model_df, cohort.innovation_count),
        average=Moments(-error[-1], average_variance),
        weights=donor_weights,
        weight_changes=weight_changes,
        transition=fit.dense.transition[:, 0],
        log_scale=fit.dense.log_scale[0],
    )
