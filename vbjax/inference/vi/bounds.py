"""Variational bounds and divergences, as differentiable functions of numpyro distributions."""

__lazy_modules__ = ["numpyro"]

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree
from numpyro import distributions

from vbjax.backend.keys import require_key, to_threefry_key
from vbjax.backend.linalg import cholesky, invert_lower
from vbjax.backend.namespace import get_namespace
from vbjax.backend.precision import preserve_float64
from vbjax.backend.programs import compile_with_cache
from vbjax.errors import InputError, build_argument_error
from vbjax.inference.promotion import use_standard_promotion
from vbjax.inference.vi.array_types import DrawValues, SquareMatrix, Vector
from vbjax.inference.vi.base import VariationalState
from vbjax.inference.vi.target import AbstractTarget, ParameterDraws
from vbjax.posterior.fit import Fit, require_fit
from vbjax.typing import Array, Scalar
from vbjax.validation import (
    require_broadcastable,
    require_callable,
    require_count,
    require_instance,
    require_level,
    require_number,
    require_positive_number,
)

MAX_DRAWS = 10_000_000


class GaussianMoments(NamedTuple):
    """The mean and the covariance of a Gaussian."""

    mean: Vector
    covariance: SquareMatrix


@preserve_float64
def approximation(fit: Fit) -> "distributions.Distribution":
    """Return the variational distribution of a fit, before any importance weighting.

    Parameters
    ----------
    fit : Fit
        A single fit by `GaussianVI`, `StochasticVI` or `BoostingVI`.

    Returns
    -------
    numpyro.distributions.Distribution
        A distribution over one vector: the continuous parameters, unconstrained and flattened, in
        the model's order. The keys of a dict are sorted.

    Examples
    --------
    >>> import jax
    >>> import vbjax as vb
    >>> jax.config.update("jax_enable_x64", True)
    >>> q = vb.approximation(vb.fit(vb.LogDensity(lambda x: -((x - 3) ** 2) / 8, 0.0)))
    >>> q.event_shape, round(float(q.mean[0]), 2)
    ((1,), 3.0)
    """
    expected = "one fit by GaussianVI, StochasticVI or BoostingVI"
    require_fit(fit, "fit", AbstractTarget, expected)
    if not isinstance(fit.state, VariationalState):
        raise InputError(f"fit must be {expected}; got a fit by {fit.uncertainty}.")
    with use_standard_promotion():
        return fit.state.approximation.to_numpyro()


def elbo(
    target: AbstractTarget | Callable[..., Array],
    q: "distributions.Distribution",
    key: PRNGKeyArray,
    draws: int = 1000,
    data: PyTree = None,
) -> Scalar:
    """Estimate the evidence lower bound, E_q[log p - log q], by Monte Carlo.

    The estimate is differentiable in the parameters of `q` and in `data`.

    Parameters
    ----------
    target : callable, LogDensity or NumPyroModel
        The unnormalised log density, as `target(x)` or `target(x, data)` for one draw `x`. For a
        model, `q` is over the vector that `vb.approximation` describes.
    q : numpyro.distributions.Distribution
        The variational distribution. Gradients in its parameters need a reparameterised sampler.
    key : jax.Array
        Random key.
    draws : int, default 1000
        Number of draws from `q`.
    data : pytree, optional
        Data for `target`.

    Returns
    -------
    jax.Array
        The scalar estimate.

    Examples
    --------
    If `q` equals the posterior, the ELBO is the log normalising constant, here log(2 pi) / 2.

    >>> import jax
    >>> from numpyro.distributions import Normal
    >>> import vbjax as vb
    >>> round(float(vb.elbo(lambda x: -(x**2) / 2, Normal(0.0, 1.0), jax.random.key(0))), 3)
    0.919
    """
    return _sample_log_ratios(target, q, key, draws, data).mean()


def renyi_bound(
    target: AbstractTarget | Callable[..., Array],
    q: "distributions.Distribution",
    key: PRNGKeyArray,
    alpha: Scalar | float,
    draws: int = 1000,
    data: PyTree = None,
) -> Scalar:
    """Estimate the variational Renyi bound, log E_q[(p / q)^(1 - alpha)] / (1 - alpha).

    Parameters
    ----------
    target : callable, LogDensity or NumPyroModel
        The unnormalised log density, as in `vb.elbo`.
    q : numpyro.distributions.Distribution
        The variational distribution.
    key : jax.Array
        Random key.
    alpha : float
        Order of the bound: 1 gives the ELBO, and 0 the log evidence.
    draws : int, default 1000
        Number of draws from `q`.
    data : pytree, optional
        Data for `target`.

    Returns
    -------
    jax.Array
        The scalar estimate. For `alpha` below 1 it has a negative bias of order 1 / `draws`.

    References
    ----------
    Li, Y. and Turner, R. E. (2016). Rényi divergence variational inference. NeurIPS.

    Examples
    --------
    Order 0 estimates the log normalising constant, 0.92, although `q` is too wide.

    >>> import jax
    >>> from numpyro.distributions import Normal
    >>> import vbjax as vb
    >>> bound = vb.renyi_bound(lambda x: -(x**2) / 2, Normal(0.0, 1.5), jax.random.key(0), alpha=0)
    >>> round(float(bound), 1)
    0.9
    """
    require_number("alpha", alpha)
    log_ratios = _sample_log_ratios(target, q, key, draws, data)
    return _compute_log_power_mean(log_ratios, 1 - alpha)


def renyi_divergence(
    p: "distributions.Distribution",
    q: "distributions.Distribution",
    alpha: Scalar | float,
    key: PRNGKeyArray | None = None,
    draws: int = 10_000,
) -> Scalar:
    """Return the Renyi divergence, log(integral of p^alpha q^(1 - alpha)) / (alpha - 1).

    It is exact for two Gaussians, and otherwise a Monte Carlo estimate from draws of `p`.

    Parameters
    ----------
    p, q : numpyro.distributions.Distribution
        Distributions of the same shape.
    alpha : float
        Order of the divergence, above 0. Order 1 is the Kullback-Leibler divergence.
    key : jax.Array, optional
        Random key, which is required unless both distributions are Gaussian.
    draws : int, default 10000
        Number of draws from `p`.

    Returns
    -------
    jax.Array
        The scalar divergence, which can be infinite for `alpha` above 1.

    References
    ----------
    van Erven, T. and Harremoës, P. (2014). Rényi divergence and Kullback-Leibler divergence. IEEE
    Transactions on Information Theory, 60(7).

    Examples
    --------
    >>> from numpyro.distributions import Normal
    >>> import vbjax as vb
    >>> round(float(vb.renyi_divergence(Normal(1.0, 1.0), Normal(0.0, 1.0), alpha=0.5)), 3)
    0.25
    """
    _require_distribution("p", p)
    _require_distribution("q", q)
    require_positive_number("alpha", alpha)
    require_count("draws", draws, MAX_DRAWS)
    key = None if key is None else require_key(key)
    if p.shape() != q.shape():
        raise InputError(f"p and q must have the same shape; got {p.shape()} and {q.shape()}.")
    with use_standard_promotion():
        p_moments = _get_gaussian_moments(p)
        q_moments = _get_gaussian_moments(q)
        if p_moments is not None and q_moments is not None:
            return _compute_gaussian_divergence(p_moments, q_moments, alpha)
    if key is None:
        raise InputError(
            "Unless p and q are both Gaussian, the divergence is estimated from draws: pass key=."
        )
    return -renyi_bound(lambda x: q.log_prob(x).sum(), p, key, alpha, draws)


def kl_divergence(
    p: "distributions.Distribution",
    q: "distributions.Distribution",
    key: PRNGKeyArray | None = None,
    draws: int = 10_000,
) -> Scalar:
    """Return the Kullback-Leibler divergence, E_p[log p - log q].

    It is exact for two Gaussians, and otherwise a Monte Carlo estimate from draws of `p`.

    Parameters
    ----------
    p, q : numpyro.distributions.Distribution
        Distributions of the same shape.
    key : jax.Array, optional
        Random key, which is required unless both distributions are Gaussian.
    draws : int, default 10000
        Number of draws from `p`.

    Returns
    -------
    jax.Array
        The scalar divergence.

    Examples
    --------
    >>> from numpyro.distributions import Normal
    >>> import vbjax as vb
    >>> round(float(vb.kl_divergence(Normal(1.0, 1.0), Normal(0.0, 1.0))), 3)
    0.5
    """
    return renyi_divergence(p, q, 1.0, key, draws)


def pac_bayes_bound(
    risk: Array | float,
    kl: Array | float,
    n: int,
    alpha: Scalar | float,
    epsilon: Scalar | float = 0.05,
) -> Array:
    """Return the PAC-Bayes bound (alpha * risk + kl - log(epsilon)) / (n * (1 - alpha)).

    For a distribution rho over the parameter, consider the Renyi divergence of order `alpha` of
    one observation's distribution from the true one. With probability 1 - `epsilon` over samples
    of size `n`, its mean under rho is at most this bound. The variational fit with `power=alpha`
    minimises the bound.

    Parameters
    ----------
    risk : float or array
        Mean under rho of the log likelihood at the true value minus that at the parameter.
    kl : float or array
        Kullback-Leibler divergence of rho from the prior.
    n : int
        Sample size.
    alpha : float
        Order of the Renyi divergence, between 0 and 1.
    epsilon : float, default 0.05
        Probability that the bound fails.

    Returns
    -------
    float or array
        The bound, with the broadcast shape of `risk` and `kl`.

    References
    ----------
    Alquier, P. and Ridgway, J. (2020). Concentration of tempered posteriors and of their
    variational approximations. Annals of Statistics, 48(3).

    Examples
    --------
    >>> import vbjax as vb
    >>> round(float(vb.pac_bayes_bound(risk=1.0, kl=2.5, n=100, alpha=0.5)), 2)
    0.12
    """
    risk = require_broadcastable("risk", risk, ())
    kl = require_broadcastable("kl", kl, np.shape(risk))
    require_number("n", n, "at least 1, as a single number", lambda value: value >= 1)
    require_level(alpha, "alpha", allow_traced=True)
    require_level(epsilon, "epsilon", allow_traced=True)
    return (alpha * risk + kl - get_namespace(epsilon).log(epsilon)) / (n * (1 - alpha))


def _require_distribution(name: str, distribution: object) -> None:
    expected = "a numpyro distribution, such as vb.approximation(fit)"
    require_instance(name, distribution, distributions.Distribution, expected)


def _sample_log_ratios(
    target: AbstractTarget | Callable[..., Array],
    q: "distributions.Distribution",
    key: PRNGKeyArray,
    draw_count: int,
    data: PyTree,
) -> DrawValues:
    """Return log p - log q at `draw_count` draws from `q`."""
    _require_distribution("q", q)
    if not isinstance(target, AbstractTarget):
        require_callable("target", target, *(["x"] if data is None else ["x", "data"]))
    key = to_threefry_key(require_key(key))
    require_count("draws", draw_count, MAX_DRAWS)
    with use_standard_promotion():
        points = q.sample(key, (draw_count,))
        log_q = q.log_prob(points).reshape(draw_count, -1).sum(axis=1)
        if isinstance(target, AbstractTarget):
            return _evaluate_model(target, points, data, log_q.dtype) - log_q
        return _evaluate_function(target, points, data) - log_q


def _evaluate_model(
    model: AbstractTarget, points: Array, data: PyTree, dtype: np.dtype
) -> DrawValues:
    model, arguments = model.bind_data(data, dtype, {})
    model.require_differentiable("A variational bound")
    if points[0].size != model.layout.continuous_size:
        raise InputError(
            f"q has {points[0].size} dimensions, but target has {model.layout.continuous_size} "
            "parameters."
        )

    def compute_log_density(point: Array) -> Scalar:
        return model.evaluate_draw(arguments, ParameterDraws(point.ravel()))[0]

    return jax.vmap(compute_log_density)(points)


def _evaluate_function(function: Callable[..., Array], points: Array, data: PyTree) -> DrawValues:
    data_arguments = () if data is None else (data,)
    log_densities = jax.vmap(lambda point: function(point, *data_arguments))(points)
    if not isinstance(log_densities, jax.Array):
        raise build_argument_error("target's return value", "a scalar", log_densities)
    if log_densities.ndim != 1:
        raise InputError(
            f"target must return a scalar, but returned shape {log_densities.shape[1:]}."
        )
    return log_densities


def _compute_log_power_mean(log_values: DrawValues, exponent: Scalar | float) -> Scalar:
    """Return log(mean(exp(exponent * log_values))) / exponent, or its limit at exponent 0."""
    safe_exponent = jnp.where(exponent == 0, 1.0, exponent).astype(log_values.dtype)
    log_mean = jax.nn.logsumexp(safe_exponent * log_values) - math.log(len(log_values))
    return jnp.where(exponent == 0, log_values.mean(), log_mean / safe_exponent)


def _get_gaussian_moments(distribution: "distributions.Distribution") -> GaussianMoments | None:
    """Return the flattened moments of a single Gaussian, or None for any other distribution."""
    while isinstance(distribution, distributions.Independent):
        distribution = distribution.base_dist
    # Multiplying by 1.0 converts integer parameters to floats, and keeps the dtype of floats.
    if isinstance(distribution, distributions.Normal):
        variances = distribution.variance.ravel() * 1.0
        return GaussianMoments(distribution.mean.ravel() * 1.0, jnp.diag(variances))
    multivariate_types = distributions.MultivariateNormal, distributions.LowRankMultivariateNormal
    if isinstance(distribution, multivariate_types) and not distribution.batch_shape:
        return GaussianMoments(distribution.mean * 1.0, distribution.covariance_matrix)
    return None


@compile_with_cache()
def _compute_gaussian_divergence(p: GaussianMoments, q: GaussianMoments, alpha: Scalar) -> Scalar:
    """Return the Renyi divergence of order `alpha` between two Gaussians, in closed form."""
    blended_root = cholesky(alpha * q.covariance + (1 - alpha) * p.covariance)
    inverse_root = invert_lower(blended_root)
    blended_log_det, p_log_det, q_log_det = (
        jnp.log(root.diagonal()).sum()
        for root in (blended_root, cholesky(p.covariance), cholesky(q.covariance))
    )
    mean_term = alpha * ((inverse_root @ (p.mean - q.mean)) ** 2).sum() / 2

    is_kl = alpha == 1
    trace = jnp.trace(inverse_root @ p.covariance @ inverse_root.T)
    kl_covariance_term = (trace - len(blended_root)) / 2 + q_log_det - p_log_det
    log_det_difference = blended_log_det - alpha * q_log_det - (1 - alpha) * p_log_det
    renyi_covariance_term = log_det_difference / jnp.where(is_kl, 1, 1 - alpha)
    divergence = mean_term + jnp.where(is_kl, kl_covariance_term, renyi_covariance_term)
    # Above order 1, the integral diverges unless the blended covariance is positive definite.
    return jnp.where(jnp.isnan(blended_log_det) & (alpha > 1), jnp.inf, divergence)
