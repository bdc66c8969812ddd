"""A factorised Gaussian approximation to the posterior of the standardised hyperparameters.

Its expectations are taken at sigma points, so it needs no gradient and runs in NumPy. A fixed
number of smooth steps makes the result a continuous, differentiable function of the data.
"""

import functools
import math
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from vbjax.backend.namespace import get_namespace
from vbjax.causal.tvp_control.config import (
    CONFIG,
    HYPERPARAMETER_COUNT,
    Hyperparameters,
    StandardizedDraws,
)
from vbjax.typing import Array

# The outer nodes of the three-point Gauss-Hermite rule, in standard deviations.
NODE = math.sqrt(3)
# Where the density is not log-concave, the precision approaches this fraction of the prior's.
MIN_PRECISION = 0.7
SOFTPLUS_SHARPNESS = 5.0


class Approximation(NamedTuple):
    """Independent normal factors, and the ELBO of those from which the last step started."""

    mean: Float[Array, "*cohort hyperparameter"]
    sd: Float[Array, "*cohort hyperparameter"]
    elbo: Float[Array, "*cohort"]


def initialize_approximation(like: Array) -> Approximation:
    """Return the starting point for each entry of `like`, in its dtype."""
    zeros = get_namespace(like).zeros((*like.shape, HYPERPARAMETER_COUNT), like.dtype)
    is_raised = np.isin(Hyperparameters._fields, ["noise_variance", "sparse_variance"])
    start = (CONFIG.initial_offset * is_raised).astype(like.dtype)
    return Approximation(zeros + np.broadcast_to(start, zeros.shape), zeros + 1, zeros[..., 0])


def update_approximation(
    log_density: Callable[[StandardizedDraws], Array], approximation: Approximation
) -> Approximation:
    """Take one damped natural-gradient step on the ELBO (Khan and Lin 2017)."""
    mean, sd, _ = approximation
    identity = np.eye(len(mean), dtype=mean.dtype)
    nodes = NODE * np.concatenate([np.zeros_like(identity[:1]), identity, -identity])
    values = log_density(mean[None] + sd[None] * nodes)
    xp = get_namespace(values)
    upper, lower = (values[1:] - values[0]).reshape(2, -1)
    gradient = (upper - lower) / (2 * NODE * sd)
    curvature = -(upper + lower) / (NODE * sd) ** 2
    elbo = values[0] + (upper + lower).sum() / (2 * NODE**2) + (xp.log(sd) + 0.5).sum()
    excess = xp.logaddexp(0, SOFTPLUS_SHARPNESS * (curvature - MIN_PRECISION))
    precision = MIN_PRECISION + excess / SOFTPLUS_SHARPNESS
    step = CONFIG.step_size * gradient / precision
    # A soft trust region limits each step to one prior sd.
    new_mean = mean + step / xp.sqrt(1 + step**2)
    return Approximation(new_mean, ((sd**-2 + precision) / 2) ** -0.5, elbo)


@functools.cache
def _make_base_draws(count: int) -> np.ndarray:
    """Return an antithetic normal Latin hypercube with identity covariance, from a fixed seed."""
    half = count // 2
    quantiles = np.array([NormalDist().inv_cdf((rank + 0.5) / half) for rank in range(half)])
    generator = np.random.RandomState(0)  # unlike Generator's, its stream is frozen
    draws = np.stack([generator.permutation(quantiles) for _ in range(HYPERPARAMETER_COUNT)], 1)
    left, _, right = np.linalg.svd(draws, full_matrices=False)
    whitened = left @ right * math.sqrt(half)
    return np.concatenate([whitened, -whitened])


def draw_proposals(approximation: Approximation) -> tuple[StandardizedDraws, Float[Array, " draw"]]:
    """Return draws from an equal mixture of `approximation` and the prior, and its log density.

    The prior's draws bound the importance weights (Hesterberg 1995), and cover the placebos'
    posteriors where those are far from the treated units'.
    """
    mean, sd, _ = approximation
    xp = get_namespace(approximation)
    base = _make_base_draws(CONFIG.draw_count // 2).astype(mean.dtype)
    points = xp.concatenate([mean[None] + sd[None] * base, np.roll(base, 1, axis=1)])
    squared_distance = (((points - mean[None]) / sd[None]) ** 2).sum(axis=1)
    log_approximation = -squared_distance / 2 - xp.log(sd).sum()
    return points, xp.logaddexp(log_approximation, -(points**2).sum(axis=1) / 2)
