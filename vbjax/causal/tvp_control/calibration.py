"""The factors by which the placebos' errors exceed the model's predictive variances."""

from jaxtyping import Bool, Float, Int

from vbjax.backend import linalg
from vbjax.backend.control_flow import scan
from vbjax.backend.namespace import get_namespace
from vbjax.causal.error_correlation import normalize_covariance
from vbjax.causal.forecast import PLACEBO_ERROR_DF
from vbjax.causal.inference.placebo import winsorize_placebo_errors
from vbjax.causal.tvp_control.cohort import Cohort
from vbjax.causal.tvp_control.config import CONFIG
from vbjax.typing import Array, Scalar

SCALE_STEPS = 10
MIN_TRAINING_PERIODS = 3


def backdate_cohort(cohort: Cohort, block_count: Int[Array, ""]) -> tuple[Cohort, Scalar]:
    """Return the cohort treated `block_count` blocks earlier, and its weight as a placebo.

    A block is as long as the treatment, if all blocks then fit in two thirds of the
    training sample. With no blocks, the cohort is unchanged.
    """
    xp = get_namespace(cohort, block_count)
    training_count = cohort.training.sum()
    max_length = 2 * training_count // (3 * CONFIG.time_placebo_count)
    length = xp.clip(max_length, 1, cohort.exposure.sum())
    origin = training_count - block_count * length
    is_valid = origin >= MIN_TRAINING_PERIODS
    rank = cohort.training.cumsum()
    block = cohort.training & (rank > origin) & (rank <= origin + length)
    is_backdated = is_valid & (block_count > 0)
    backdated = cohort._replace(
        training=cohort.training & ((rank <= origin) | ~is_backdated),
        post_treatment=xp.where(is_backdated, block, cohort.post_treatment),
        exposure=xp.where(is_backdated, block, cohort.exposure),
    )
    return backdated, is_backdated.astype(cohort.Y.dtype)


def estimate_variance_factors(
    ratios: Float[Array, "statistic placebo"], weights: Float[Array, " placebo"]
) -> Float[Array, " statistic"]:
    """Return the variances of Student t errors whose squares are `ratios`, by EM.

    The prior's mode is a variance of one.
    """
    xp = get_namespace(ratios, weights)
    df, prior_count = PLACEBO_ERROR_DF, CONFIG.calibration_prior_count

    def step(squared_scale: Array, _: Array) -> tuple[Array, None]:
        total = ((df + 1) * ratios / (df + ratios / squared_scale[:, None])) @ weights
        return (total + prior_count * (df - 2) / df) / (weights.sum() + prior_count), None

    squared_scale, _ = scan(xp, step, xp.ones_like(ratios[:, 0]), xp.arange(SCALE_STEPS))
    return squared_scale * df / (df - 2)


def update_error_covariance(
    covariance: Float[Array, "row row"],
    is_used: Bool[Array, " row"],
    variance_factor: Scalar,
    scores: Float[Array, "unit row"],
    placebo_weights: Float[Array, " unit"],
) -> Float[Array, "row row"]:
    """Return the posterior mean covariance of standardised errors, given the placebos' `scores`.

    The prior is an inverse Wishart around `variance_factor` times the correlation of `covariance`.
    Rows outside `is_used` are independent.
    """
    xp = get_namespace(covariance, scores)
    sd = xp.sqrt(xp.where(is_used, covariance.diagonal(), 1))
    is_placebo = placebo_weights >= placebo_weights.max() / 2
    scores = winsorize_placebo_errors(scores, is_placebo, is_used)
    total = CONFIG.model_df * variance_factor * covariance / xp.outer(sd, sd)
    total = total + (placebo_weights[:, None] * scores).T @ scores
    posterior = total / (CONFIG.model_df + placebo_weights.sum())
    return xp.where(is_used[:, None] & is_used[None], posterior, xp.eye(len(sd), dtype=sd.dtype))


def build_error_paths(
    covariance: Float[Array, "row row"],
    is_used: Bool[Array, " row"],
    row_weights: Float[Array, " row"],
    sd: Float[Array, "row member"],
    average_variance: Float[Array, " member"],
    member_shares: Float[Array, " member"],
) -> Float[Array, "member path row"]:
    """Return paths whose outer products sum to each member's calibrated error covariance.

    `covariance` is that of the errors over `sd`. To match the variance of the average under
    `row_weights`, it gains a constant error, or its correlation is mixed with independence. What
    remains of a member's mismatch scales its paths. Rows outside `is_used` have no error.
    """
    xp = get_namespace(covariance, sd)
    eps = xp.finfo(sd.dtype).eps
    identity = xp.eye(len(sd), dtype=sd.dtype)
    pairs = is_used[:, None] & is_used[None]
    correlation, sd_factors = normalize_covariance(covariance)
    sd = sd * sd_factors[:, None]
    weighted_sd = row_weights[:, None] * sd
    full_variance = weighted_sd.sum(axis=0) ** 2
    target, modelled, independent = (
        variance / full_variance @ member_shares
        for variance in (
            average_variance,
            (weighted_sd * (correlation @ weighted_sd)).sum(axis=0),
            (weighted_sd**2).sum(axis=0),
        )
    )
    margin = eps**0.25
    common_variance = xp.maximum(target - modelled, 0)
    noise_share = xp.clip((modelled - target) / (abs(modelled - independent) + margin), margin, 1)
    correlation = (1 - noise_share) * correlation + noise_share * identity
    root = linalg.cholesky(correlation + common_variance * pairs.astype(sd.dtype))
    factor = xp.sqrt(average_variance / ((root.T @ weighted_sd) ** 2).sum(axis=0))
    return root.T[None] * xp.where(is_used[:, None], sd * factor[None], 0).T[:, None]
