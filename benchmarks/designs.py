"""Designs other than the paper's, on which to try the time-varying regressions. T = 200, p = 50."""

import numpy as np
from scipy.signal import lfilter

PERIODS, TERMS = 200, 50
EFFECT_SIZES = np.array([-1.7, 2.9, 1.4, -2.3])
SAMPLE_FRACTION = np.linspace(0, 1, PERIODS)[:, None]


def _simulate_regression(rng, active_coef, X=None, noise=None):
    coef = np.zeros((PERIODS, TERMS))
    coef[:, : active_coef.shape[-1]] = active_coef
    X = rng.normal(size=coef.shape) if X is None else X
    noise = rng.normal(size=PERIODS) if noise is None else noise
    return {"y": (X * coef).sum(axis=1) + noise, "X": X, "coef": coef, "active": coef != 0}


def _simulate_active_intervals(rng):
    """Drifting coefficients, each on for a random stretch of at least a third of the sample."""
    starts = rng.uniform(-0.3, 0.6, 4)
    is_active = (starts < SAMPLE_FRACTION) & (
        np.maximum(starts, 0) + rng.uniform(1 / 3, 1, 4) > SAMPLE_FRACTION
    )
    return is_active * (EFFECT_SIZES + rng.normal(0, 0.05, (PERIODS, 4)).cumsum(axis=0))


def _simulate_autocorrelated(rng):
    X = lfilter([0.19**0.5], [1, -0.9], rng.normal(size=(2 * PERIODS, TERMS)), axis=0)
    return _simulate_regression(rng, _simulate_active_intervals(rng), X[PERIODS:])


def _simulate_outliers(rng):
    noise = rng.normal(size=PERIODS) * np.where(rng.uniform(size=PERIODS) < 0.05, 10, 1)
    return _simulate_regression(rng, _simulate_active_intervals(rng), noise=noise)


def simulate_collinear_pair(rng):
    """Two predictors that matter only through their difference."""
    X = rng.normal(size=(PERIODS, TERMS))
    X[:, 1] = X[:, 0] + 0.1 * X[:, 1]
    return _simulate_regression(rng, np.array([10.0, -10.0]), X)


DESIGNS = {
    "constant": lambda rng: _simulate_regression(rng, EFFECT_SIZES),
    "smooth drift": lambda rng: _simulate_regression(
        rng, EFFECT_SIZES + np.sin(2 * np.pi * (SAMPLE_FRACTION + rng.uniform(size=4)))
    ),
    "breaks": lambda rng: _simulate_regression(
        rng, np.where(rng.uniform(0.2, 0.8, 4) > SAMPLE_FRACTION, EFFECT_SIZES, rng.normal(0, 2, 4))
    ),
    "many small effects": lambda rng: _simulate_regression(rng, rng.normal(0, 0.15, TERMS)),
    "a few weak effects": lambda rng: _simulate_regression(rng, EFFECT_SIZES / 8),
    "25 large effects": lambda rng: _simulate_regression(rng, rng.normal(0, 1, 25)),
    "autocorrelated predictors": _simulate_autocorrelated,
    "outliers": _simulate_outliers,
}
