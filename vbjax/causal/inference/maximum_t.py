"""The distribution of the largest t statistic, for simultaneous bands and the pre-trend test."""

from typing import cast

import numpy as np
from jaxtyping import Float

from vbjax.causal.contrasts import Effects
from vbjax.causal.error_correlation import normalize_covariance
from vbjax.typing import Array

DRAW_COUNT = 10_000
# Placebo covariances are singular if the periods outnumber the placebos.
JITTER = 1e-8


def simulate_errors(
    covariance: Float[np.ndarray, "entry entry"], effects: Effects, seed: int
) -> Float[np.ndarray, "draw entry"]:
    """Return fixed draws of errors with this `covariance`, and with the tails of `effects`."""
    generator = np.random.RandomState(seed)  # unlike Generator's, its stream is frozen
    correlation, sd = map(np.asarray, normalize_covariance(cast(Array, covariance)))
    root = np.linalg.cholesky(correlation + JITTER * np.eye(len(sd)))
    normals = generator.standard_normal((DRAW_COUNT, len(sd))) @ root.T
    mixing = generator.chisquare(effects.df, (DRAW_COUNT, 1)) / effects.df
    return effects.scale_to_sd_ratio * sd * normals / np.sqrt(mixing)


def run_pre_trend_test(
    leads: Effects, covariance: Float[np.ndarray, "lead lead"], trend: Float[np.ndarray, " lead"]
) -> tuple[float, float]:
    """Return the t statistic of a linear trend, and the p-value of a test that all leads are zero.

    `trend` holds the leads' means under a trend of slope one. The test takes the smaller of two
    p-values: that of the trend, by generalised least squares, and that of the largest t statistic
    among the leads and their changes. Unlike a Wald test's, its power against a trend does not fall
    with the number of leads.
    """
    identity = np.eye(len(covariance))
    # Few placebos estimate the covariance's small eigenvalues poorly.
    ridge = len(identity) / leads.df * np.linalg.eigvalsh(covariance)[len(identity) // 2]
    slope = np.linalg.solve(covariance + ridge * identity, trend)
    contrasts = np.vstack([slope, identity, np.diff(identity, axis=0)])
    contrasts /= np.sqrt((contrasts @ covariance * contrasts).sum(axis=1, keepdims=True))
    scores = np.vstack([leads.mean, simulate_errors(covariance, leads, seed=0)]) @ contrasts.T
    statistics = np.column_stack([abs(scores[:, 0]), abs(scores[:, 1:]).max(axis=1)])
    ranks = statistics.argsort(axis=0).argsort(axis=0).max(axis=1)
    return float(scores[0, 0]), float((ranks >= ranks[0]).mean())
