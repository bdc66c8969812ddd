"""The random walk filters, against dense Gaussian algebra and enumeration of regimes."""

import itertools

import jax
import numpy as np
import scipy.special

from tests.support import assert_close
from vbjax.statespace import switching_filter

PERIOD_COUNT = 5


def make_factors(rng, shape, min_precision, max_precision):
    centre, shift = rng.normal(size=(2, *shape))
    precision = rng.uniform(min_precision, max_precision, shape)
    return switching_filter.GaussianFactors(centre, shift, precision)


FACTORS = make_factors(np.random.default_rng(0), (PERIOD_COUNT, 1), 0.5, 3)


def compute_dense_posterior(loadings):
    """Return the log normalizer, mean and variance, for b = `loadings` @ standard normals."""
    shift = (FACTORS.shift + FACTORS.precision * FACTORS.centre)[:, 0] @ loadings
    covariance = np.linalg.inv(np.eye(PERIOD_COUNT) + loadings.T @ (FACTORS.precision * loadings))
    log_determinant = np.linalg.slogdet(covariance).logabsdet
    log_factor_at_zero = FACTORS.evaluate_log(0).sum()
    log_normalizer = log_factor_at_zero + (shift @ covariance @ shift + log_determinant) / 2
    mean = loadings @ covariance @ shift
    return log_normalizer, mean, np.diag(loadings @ covariance @ loadings.T)


def test_log_normalizer_and_moments_equal_dense_posterior():
    state_variance = np.random.default_rng(1).uniform(0.1, 1, (PERIOD_COUNT, 1))
    transition = np.ones_like(state_variance)
    smoothed = switching_filter.smooth_walks(FACTORS, transition, state_variance)
    expected = compute_dense_posterior(np.tri(PERIOD_COUNT) * state_variance.T**0.5)
    assert_close(tuple(values[..., 0] for values in smoothed[:3]), expected)


def test_predict_associative_scan_equals_predict_sequential():
    rng = np.random.default_rng(2)
    shape = (37, 3)
    factors = make_factors(rng, shape, 0, 50)
    transition = (rng.uniform(size=shape) < 0.9).astype(float)
    state_variance = rng.uniform(-0.2, 1, shape).clip(0)
    actual = jax.jit(switching_filter.predict_associative_scan)(factors, transition, state_variance)
    assert_close(actual, switching_filter.predict_sequential(factors, transition, state_variance))


def test_switching_log_normalizer_equals_sum_over_regime_paths():
    state_variance = 0.2
    slab_variance = 2.0
    log_weights = np.random.default_rng(3).normal(-1, 1, (4, PERIOD_COUNT, 1))
    on, start, stop, restart = log_weights[..., 0]
    path_log_weights = []
    for regimes in itertools.product(["off", "continued", "started"], repeat=PERIOD_COUNT):
        transitions = list(itertools.pairwise(("off", *regimes)))
        if ("off", "continued") in transitions or set(regimes) == {"off"}:
            continue
        loadings = np.zeros((PERIOD_COUNT, PERIOD_COUNT))
        log_prior = 0
        for t, (previous, current) in enumerate(transitions):
            if current == "continued":
                loadings[t] = loadings[t - 1]
                loadings[t, t] = state_variance**0.5
                log_prior += on[t]
            elif current == "started":
                loadings[t, t] = slab_variance**0.5
                log_prior += on[t] + (start if previous == "off" else restart)[t]
            elif previous != "off":
                log_prior += stop[t]
        log_normalizer, _, _ = compute_dense_posterior(loadings)
        path_log_weights.append(log_prior + log_normalizer)

    prior = switching_filter.SwitchingPrior(
        *log_weights, np.full((PERIOD_COUNT, 1), state_variance), np.array([slab_variance])
    )
    actual = switching_filter.compute_switching_log_normalizer(FACTORS, prior, jax.nn.logsumexp)
    assert_close(actual[0], scipy.special.logsumexp(path_log_weights))
