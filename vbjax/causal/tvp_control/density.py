"""The model of one cohort and its donors, and the log density of its hyperparameters.

With z_j a unit's outcome over a power of its level, each unit i follows

    z_it = sum_j w_ijt z_jt + seasonal terms + noise + AR(1) + level + slope.

All units share the hyperparameters, so one Kalman filter whitens the whole panel, and one ridge
regression on the innovations integrates out every unit's dense weights. A donor's regression on the
other donors, which is its placebo, follows from the leave-one-out identities. The treated units
also have sparse weights on their nearest donors, which may change over time.
"""

from typing import NamedTuple

from jaxtyping import Float

from vbjax.backend.indexing import find_span
from vbjax.backend.namespace import get_namespace
from vbjax.causal.tvp_control.cohort import Cohort
from vbjax.causal.tvp_control.config import CONFIG, StandardizedDraws, constrain_hyperparameters
from vbjax.causal.tvp_control.dense_weights import DenseFit, DrawsByUnit, fit_dense_weights
from vbjax.causal.tvp_control.regression import (
    Rows,
    SparseFit,
    fit_sparse_regression,
    sum_products,
)
from vbjax.typing import Array


class ModelFit(NamedTuple):
    """Every unit's posterior, for each draw of the hyperparameters.

    Attributes
    ----------
    sum_of_squares, log_likelihood
        Each unit's residual sum of squares and log marginal likelihood, before treatment and
        without the sparse weights.
    member_log_likelihood
        The members' mean log marginal likelihood with the sparse weights.
    """

    dense: DenseFit
    sparse: SparseFit
    log_prior: Float[Array, " draw"]
    sum_of_squares: DrawsByUnit
    log_likelihood: DrawsByUnit
    member_log_likelihood: Float[Array, " draw"]


class Errors(NamedTuple):
    """The scaled outcomes minus their predictions, and the residuals of the regressors."""

    placebos: Float[Array, "draw row unit"]
    members: Float[Array, "draw row member"]
    columns: Rows
    sparse_terms: Float[Array, "draw row term"]


def select_sparse_terms(cohort: Cohort, columns: Rows) -> Float[Array, "draw row term"]:
    """Return the columns of the prior mean, the neighbours' deviations and their changes."""
    return columns[:, :, -1 - 2 * len(cohort.neighbors) :]


def fit_model(cohort: Cohort, standardized: StandardizedDraws) -> ModelFit:
    """Integrate out every unit's weights, states and innovation variance."""
    xp = get_namespace(cohort, standardized)
    eps = xp.finfo(cohort.Y.dtype).eps
    draws = constrain_hyperparameters(standardized)
    dense = fit_dense_weights(cohort, draws)
    ridge, prior_ridge = dense.ridge, dense.prior_ridge
    count, unit_count = cohort.innovation_count, len(cohort.donors)

    # The likelihood is conditional on the pseudo-observations, which belong to the prior.
    joint_squares = ridge.sum_of_squares[:, :unit_count]
    squares = abs(joint_squares - prior_ridge.sum_of_squares) + eps**0.7 * joint_squares + eps**2
    squares = xp.where(cohort.has_innovations, squares, xp.exp(dense.log_variance)[:, None])
    log_determinant = ridge.log_determinant[:, :unit_count] - prior_ridge.log_determinant
    log_jacobian = -(log_determinant + dense.log_determinant[:, None]) / 2 - count * dense.log_scale

    terms = select_sparse_terms(cohort, ridge.rows)
    term_variance = sum_products(terms, terms) / count
    similarity = cohort.similarity[None]
    change_sd = xp.sqrt(draws.change_variance)[:, None] * similarity
    ones = xp.ones_like(term_variance[:, :1])
    relative_sd = xp.concatenate([ones, ones * similarity, change_sd], axis=1)
    # One innovation is needed for the noise variance, and cannot also select a donor.
    relative_sd = relative_sd * (1 - 1 / count)
    floored_variance = term_variance + eps**0.5 * term_variance[:, :1] + eps**2
    # With persistent or heavy-tailed residuals a regression is often spurious, so it shrinks more.
    persistent_variance = draws.ar_variance + draws.level_variance + draws.slope_variance
    noise_share = draws.noise_variance / (draws.noise_variance + persistent_variance)
    sparse_variance = (
        draws.sparse_variance * (noise_share / cohort.kurtosis_ratio) ** CONFIG.noise_share_power
    )
    sparse = fit_sparse_regression(
        gram=terms.mT @ select_sparse_terms(cohort, ridge.residuals),
        products=terms.mT @ ridge.residuals[:, :, cohort.members],
        sum_of_squares=squares[:, cohort.members],
        prior_sd=relative_sd * xp.sqrt(sparse_variance[:, None] / floored_variance),
        target_shares=cohort.member_shares,
        row_count=count,
        df=CONFIG.sparse_df * cohort.kurtosis_ratio**CONFIG.noise_share_power,
    )
    member_terms = log_jacobian[:, cohort.members] - count * xp.log(sparse.sum_of_squares) / 2
    return ModelFit(
        dense=dense,
        sparse=sparse,
        log_prior=-(standardized**2).sum(axis=1) / 2,
        sum_of_squares=squares,
        log_likelihood=log_jacobian - count * xp.log(squares) / 2,
        member_log_likelihood=member_terms @ cohort.member_shares - sparse.log_determinant / 2,
    )


def select_post_treatment(cohort: Cohort, fit: ModelFit) -> Rows:
    """Return the innovations of `find_span(cohort.post_treatment)`, and zero in other rows."""
    rows = find_span(cohort.post_treatment)
    indicator = cohort.post_treatment.astype(cohort.Y.dtype)[rows]
    return fit.dense.innovations[:, rows] * indicator[None, :, None]


def compute_errors(cohort: Cohort, fit: ModelFit, innovations: Rows) -> Errors:
    """Return the prediction errors of some rows of `fit.dense.innovations`, or of their means."""
    ridge, unit_count = fit.dense.ridge, len(cohort.donors)
    columns = innovations - ridge.predict(innovations)
    sparse_terms = select_sparse_terms(cohort, columns)
    placebos = columns[:, :, :unit_count] / ridge.retention[:, None, :unit_count]
    members = columns[:, :, cohort.members] - sparse_terms @ fit.sparse.mean
    return Errors(placebos, members, columns, sparse_terms)


def compute_placebo_losses(cohort: Cohort, fit: ModelFit, errors: Rows) -> DrawsByUnit:
    """Return each placebo's log RMSE times its power, from its post-treatment `errors`."""
    xp = get_namespace(cohort, errors)
    squares = sum_products(errors, errors) + CONFIG.average_loss_weight * errors.sum(axis=1) ** 2
    log_rmse = xp.log(squares + xp.finfo(errors.dtype).eps ** 1.5) / 2 + fit.dense.log_scale
    power = CONFIG.placebo_power / (1 + cohort.placebo_weights.sum() / CONFIG.max_placebo_count)
    return power * cohort.placebo_weights[None] * log_rmse


def temper_log_likelihood(cohort: Cohort, fit: ModelFit, log_likelihood: Array) -> Array:
    """Return the terms of the log posterior for the units in the columns of `log_likelihood`.

    A unit's likelihood matters less if there are many placebos. With heavy tails it rests on a few
    periods, so the donors' mean likelihood takes a part of its power, times the kurtosis ratio.
    """
    placebo_count = cohort.placebo_weights.sum()
    discount = placebo_count / CONFIG.likelihood_placebo_count
    power = 1 / (1 + discount + cohort.innovation_count / CONFIG.max_likelihood_periods)
    power = power * cohort.has_innovations.astype(power.dtype)
    pooled_share = (1 - 1 / cohort.kurtosis_ratio) * discount / (1 + discount)
    pooled = fit.log_likelihood @ cohort.placebo_weights / (placebo_count + 1)
    pooled = cohort.kurtosis_ratio * pooled
    return power * ((1 - pooled_share) * log_likelihood + pooled_share * pooled[:, None])


def combine_log_density(cohort: Cohort, fit: ModelFit, losses: DrawsByUnit) -> Array:
    """Return the log prior, less the placebos' losses, plus the tempered log likelihood."""
    log_likelihood = temper_log_likelihood(cohort, fit, fit.member_log_likelihood[:, None])
    return fit.log_prior - losses.sum(axis=1) + log_likelihood[:, 0]


def compute_log_density(cohort: Cohort, standardized: StandardizedDraws) -> Float[Array, " draw"]:
    """Return the log generalised posterior of standardised hyperparameters, up to a constant."""
    fit = fit_model(cohort, standardized)
    errors = compute_errors(cohort, fit, select_post_treatment(cohort, fit))
    return combine_log_density(cohort, fit, compute_placebo_losses(cohort, fit, errors.placebos))
