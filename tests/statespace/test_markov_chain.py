"""The two-pass chain smoother, against the dense joint Gaussian."""

from typing import NamedTuple

import jax
import numpy as np
import pytest

from tests.support import assert_close
from vbjax.backend import devices
from vbjax.statespace import markov_chain

PERIOD_COUNT = 9
INITIAL_VARIANCE = 4.0

parametrize_dynamics = pytest.mark.parametrize(
    ("order", "decay"), [(1, 1.0), (1, -0.6), (2, 1.0), (2, 0.8)]
)


class DensePosterior(NamedTuple):
    """The posterior of the standardised initial level, initial x and innovations.

    `loadings` maps that vector to z.
    """

    loadings: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray
    log_normalizer: float


def make_chain(decay):
    """Return a chain with every fourth period unobserved, and one nearly zero state variance."""
    rng = np.random.default_rng(0)
    precision = rng.uniform(0.5, 3, PERIOD_COUNT)
    precision[::4] = 0
    state_variance = np.exp(rng.normal(size=PERIOD_COUNT))
    state_variance[5] *= 1e-30
    shift = precision * rng.normal(size=PERIOD_COUNT)
    return markov_chain.GaussianChain(precision, shift, state_variance, decay, INITIAL_VARIANCE)


def compute_dense_posterior(chain, order):
    identity = np.eye(PERIOD_COUNT + 2)
    level, x, *innovations = identity
    rows = []
    for innovation in innovations:
        x = chain.decay * x + innovation
        level = level + x
        rows.append(level if order == 2 else x)
    prior_sd = np.append([INITIAL_VARIANCE, INITIAL_VARIANCE], chain.state_variance) ** 0.5
    loadings = np.array(rows) * prior_sd
    covariance = np.linalg.inv(identity + loadings.T * chain.precision @ loadings)
    mean = covariance @ loadings.T @ chain.shift
    log_normalizer = (np.linalg.slogdet(covariance).logabsdet + chain.shift @ loadings @ mean) / 2
    return DensePosterior(loadings, mean, covariance, log_normalizer)


@parametrize_dynamics
def test_smooth_chain_equals_dense_posterior(order, decay):
    chain = make_chain(decay)
    loadings, mean, covariance, log_normalizer = compute_dense_posterior(chain, order)
    innovation_sd = chain.state_variance**0.5
    smoothed = markov_chain.smooth_chain(chain, order)
    assert_close(markov_chain.compute_log_normalizer(chain, order), log_normalizer)
    assert_close(smoothed.mean, loadings @ mean)
    assert_close(smoothed.variance, np.diag(loadings @ covariance @ loadings.T))
    assert_close(smoothed.innovation_score * innovation_sd, mean[2:])
    variance_ratio = 1 - smoothed.innovation_information * innovation_sd**2
    assert_close(variance_ratio, np.diag(covariance)[2:])


@parametrize_dynamics
def test_sample_chain_has_dense_posterior_moments(order, decay):
    chain = make_chain(decay)
    loadings, mean, covariance, _ = compute_dense_posterior(chain, order)
    normals = jax.random.normal(jax.random.key(0), (40_000, len(chain.shift) + 2))
    paths, innovations = jax.vmap(lambda row: markov_chain.sample_chain(chain, order, row))(normals)
    standardized = np.asarray(innovations) / chain.state_variance**0.5
    assert_close(np.cov(np.asarray(paths).T), loadings @ covariance @ loadings.T, 0.03, 0.02)
    assert_close(standardized.mean(axis=0), mean[2:], 0, 0.02)
    assert_close(standardized.var(axis=0), np.diag(covariance)[2:], 0.03)


@parametrize_dynamics
def test_associative_scans_equal_sequential_scans(order, decay, monkeypatch):
    rng = np.random.default_rng(3)
    shape = (37, 2)
    precision = rng.uniform(-1, 5, shape).clip(0)
    state_variance = np.exp(rng.uniform(-40, 2, shape))
    chain = markov_chain.GaussianChain(
        precision, precision * rng.normal(size=shape), state_variance, decay, 100.0
    )
    normals = rng.normal(size=(39, 2))

    def run_passes():
        return jax.jit(
            lambda chain: (
                markov_chain.smooth_chain(chain, order),
                markov_chain.sample_chain(chain, order, normals),
                markov_chain.compute_log_normalizer(chain, order),
            )
        )(chain)

    expected = run_passes()
    monkeypatch.setattr(devices, "_get_platform", lambda: "gpu")
    assert_close(run_passes(), expected, 1e-7, 1e-9)
