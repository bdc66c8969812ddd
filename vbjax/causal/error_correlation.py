"""The correlation between the treated units' errors."""

import numpy as np
from jaxtyping import Bool, Float

from vbjax.backend.indexing import tree_take
from vbjax.backend.namespace import get_namespace
from vbjax.backend.reductions import normalize_log_weights
from vbjax.typing import Array

Correlation = Float[Array, "treated treated"]

# The prior of the share of the error variance that is a shock common to all treated units. Its
# mass at zero keeps the intervals of independent units at their level in short panels.
COMMON_SHARES = np.append(0, 0.95 * 0.6 ** np.arange(14))
COMMON_SHARE_PRIOR = np.append(0.9, np.full(14, 0.1 / 14))
# The residuals are summed over this many periods, since a persistent shock weighs more in the
# average effect than in one period.
WINDOW_LENGTH = 3


def normalize_covariance(
    covariance: Float[Array, "entry entry"],
) -> tuple[Float[Array, "entry entry"], Float[Array, " entry"]]:
    """Return the correlation matrix and the standard deviations of `covariance`."""
    sd = get_namespace(covariance).sqrt(covariance.diagonal())
    return covariance / sd[:, None] / sd[None], sd


def _estimate_common_share(
    correlation: Correlation, residuals: Array, training: Bool[Array, "treated time"]
) -> Array:
    """Return the share of a common shock, from the sums of the standardised `residuals`.

    The estimate reproduces the posterior mean of the log variance of the units' total. The
    likelihood is tempered by the effective sample size of autocorrelated residuals.
    """
    xp = get_namespace(correlation, residuals, training)
    dtype = residuals.dtype
    tiny = xp.finfo(dtype).eps
    # A stable sort makes the training periods adjacent, whatever padding separates them.
    order = xp.argsort(~training.any(axis=0), stable=True)
    residuals, training = (values.T for values in tree_take((residuals.T, training.T), order))
    # A filter's first residual is zero by construction.
    indicator = (training & (training.cumsum(axis=1) > 1)).astype(dtype)
    padded = xp.pad(indicator * residuals, ((0, 0), (WINDOW_LENGTH, 0))).cumsum(axis=1)
    residuals = indicator * (padded[:, WINDOW_LENGTH:] - padded[:, :-WINDOW_LENGTH])
    mse = (residuals**2).sum(axis=1) / xp.maximum(indicator.sum(axis=1), 1)
    scores = residuals / xp.sqrt(mse + tiny**1.5)[:, None]
    autocorrelation = (scores[:, 1:] * scores[:, :-1]).sum() / ((scores**2).sum() + tiny)
    power = (1 - autocorrelation**2) / (1 + autocorrelation**2)

    shares = COMMON_SHARES.astype(dtype)[:, None]
    counts = indicator.sum(axis=0)
    base_variance = (indicator * (correlation @ indicator)).sum(axis=0)
    variance = (1 - shares) * base_variance[None] + shares * counts[None] ** 2
    variance = xp.where(counts[None] > 0, variance, 1)
    log_likelihood = -(xp.log(variance) + scores.sum(axis=0)[None] ** 2 / variance).sum(axis=1) / 2
    posterior = normalize_log_weights(
        np.log(COMMON_SHARE_PRIOR, dtype=dtype) + power * log_likelihood
    )

    members = training.any(axis=1).astype(dtype)
    max_excess = abs(members.sum() ** 2 / (members @ correlation @ members) - 1) + tiny
    return xp.expm1(posterior @ xp.log1p(shares[:, 0] * max_excess)) / max_excess


def estimate_error_correlation(
    weights: Float[Array, "treated unit"],
    residuals: Float[Array, "treated time"],
    training: Bool[Array, "treated time"],
) -> Correlation:
    """Return the correlation from the donors that the units share, and from a common shock.

    The first follows from the donor `weights` if all units have i.i.d. shocks. The second is
    whatever else the `residuals` share in the `training` periods.
    """
    xp = get_namespace(weights, residuals)
    identity = xp.eye(len(weights), dtype=weights.dtype)
    if len(weights) == 1:
        return identity
    correlation, _ = normalize_covariance(identity + weights @ weights.T)
    share = _estimate_common_share(correlation, residuals, training)
    return share + (1 - share) * correlation
