"""Fourier terms for given seasonal periods, and the search for a period in the data."""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from vbjax.backend.namespace import get_namespace
from vbjax.typing import Array, Scalar, Series
from vbjax.validation import build_argument_error

# A period up to this length has all its harmonics, and an integer one can be found in the data.
MAX_EXACT_PERIOD = 53
# The harmonics of a longer period, as in Taylor and Letham's (2018) yearly pattern.
SMOOTH_HARMONIC_COUNT = 10
MAX_PERIOD_COUNT = 8
# The prior odds of a period p are (PRIOR_PERIOD_SCALE * p)^-2, which sum to about 0.07.
PRIOR_PERIOD_SCALE = 3.0


class SeasonalTerms(NamedTuple):
    """Regressors, and the relative prior sds of their coefficients."""

    regressors: Float[Array, "time term"]
    sd: Float[Array, " term"]


def require_seasonal_periods(periods: Any) -> tuple[float, ...] | None:
    """Return `periods` as a tuple, or raise `InputError` unless they are valid cycle lengths."""
    if periods is None:
        return None
    values = list(periods) if np.iterable(periods) else [periods]
    if len(values) > MAX_PERIOD_COUNT or not all(
        isinstance(value, numbers.Real) and 2 <= float(value) < math.inf for value in values
    ):
        expected = f"up to {MAX_PERIOD_COUNT} numbers of at least 2, such as (7, 365.25), or None"
        raise build_argument_error("seasonal_periods", expected, periods)
    return tuple(map(float, values))


def count_harmonics(period: float) -> int:
    """Return the number of Fourier frequencies that represent a pattern of this `period`."""
    return math.floor(period / 2) if period <= MAX_EXACT_PERIOD else SMOOTH_HARMONIC_COUNT


def build_fourier_terms(
    clock: Series, period: Scalar | float, harmonic_count: int
) -> SeasonalTerms:
    """Return the first harmonics. Those above the Nyquist frequency have no variance."""
    xp = get_namespace(clock, period)
    harmonics = np.arange(1, harmonic_count + 1, dtype=clock.dtype)
    angles = 2 * np.pi * xp.outer(clock % period / period, harmonics)
    sd = xp.where(2 * harmonics <= period, harmonics**-0.5, 0)
    regressors = xp.concatenate([xp.cos(angles), xp.sin(angles)], axis=1)
    return SeasonalTerms(regressors, xp.concatenate([sd, sd]))


def _get_max_period(period_count: int) -> int:
    return max(min(MAX_EXACT_PERIOD, period_count // 2), 2)


def count_detected_terms(period_count: int) -> int:
    """Return the number of terms that `find_seasonal_terms` returns."""
    return 2 * (_get_max_period(period_count) // 2)


def find_seasonal_terms(
    clock: Series, innovations: Float[Array, "time member"], is_fitted: Series, weights: Array
) -> SeasonalTerms:
    """Return the terms of the integer period that best explains the members' `innovations`.

    A period's evidence is the log Bayes factor of its phase means under Zellner's g-prior. The
    prior sd is the fitted pattern's, times the posterior margin of that period over the next best
    explanation, which includes no pattern. It is zero at a tie, so the result is continuous.
    """
    xp = get_namespace(clock, innovations)
    dtype = innovations.dtype
    periods = np.arange(2, _get_max_period(len(clock)) + 1)
    term_periods = np.repeat(periods, periods)
    phases = np.concatenate([np.arange(period) for period in periods])
    time_phases = xp.where(is_fitted[None] > 0, clock[None] % periods[:, None].astype(dtype), -1)
    in_phase = (time_phases[term_periods - 2] == phases[:, None].astype(dtype)).astype(dtype)
    row_count = xp.maximum(is_fitted.sum(), 1)
    centered = is_fitted[:, None] * (innovations - (is_fitted @ innovations)[None] / row_count)
    squares = (in_phase @ centered) ** 2 / xp.maximum(in_phase.sum(axis=1, keepdims=True), 1)
    total = (centered**2).sum(axis=0) + xp.finfo(dtype).eps ** 2
    explained = (periods[:, None] == term_periods[None]).astype(dtype) @ squares / total[None]

    lengths = periods.astype(dtype)
    unexplained = abs(1 - explained) + xp.finfo(dtype).eps ** 0.5
    # Empirical Bayes sets g to the F statistic less one. It is at least the number of cycles.
    residual_count = xp.maximum(row_count - lengths, 1)[:, None]
    f_statistic = explained / (lengths[:, None] - 1) / (unexplained / residual_count)
    g = xp.maximum(f_statistic - 1, row_count / lengths[:, None])
    log_factors = residual_count * xp.log1p(g) - (row_count - 1) * xp.log1p(g * unexplained)
    evidence = log_factors @ weights / 2 - 2 * xp.log(PRIOR_PERIOD_SCALE * lengths)
    # A pattern must occur twice.
    evidence = xp.where(2 * lengths <= row_count + 1, evidence, 0)
    best = evidence.argmax()
    runner_up = xp.where(xp.arange(len(periods)) == best, 0, evidence).max()
    margin = xp.tanh(xp.maximum(evidence[best] - xp.maximum(runner_up, 0), 0) / 2)
    period = xp.asarray(lengths)[best]
    terms = build_fourier_terms(clock, period, int(periods[-1]) // 2)
    variance_ratio = 2 * (g[best] @ weights) / row_count
    return terms._replace(sd=margin * xp.sqrt(variance_ratio) * (terms.sd > 0).astype(dtype))
