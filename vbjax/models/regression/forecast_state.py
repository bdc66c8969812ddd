"""Forecasts from the last period of a time-varying regression."""

import math
from typing import NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float, PRNGKeyArray
from numpy.typing import ArrayLike

from vbjax.backend import linalg
from vbjax.backend.conversion import as_required_array, cast_tree
from vbjax.backend.namespace import get_namespace
from vbjax.backend.programs import compile_if_traced, compile_with_cache
from vbjax.backend.random import draw_normals
from vbjax.models.standardization import Scaling
from vbjax.posterior.marginals import Normal, StudentT
from vbjax.typing import Array, Scalar, TermVector
from vbjax.validation import Check, enforce_checks, is_not_finite, require_shape

TermDraws = Float[Array, "draw term"]

MAX_FORECAST_PERIODS = 10_000
MAX_INVERSE_DF = 0.4  # keeps the predictive variance finite


class StudentTNoise(NamedTuple):
    """The tails of Student-t noise whose log squared scale h follows a random walk.

    Attributes
    ----------
    inverse_df
        The reciprocal of the degrees of freedom.
    log_scale_variance, step_variance
        The posterior variance of h in the last period, and its increase in each later period.
    """

    inverse_df: Scalar
    log_scale_variance: Scalar
    step_variance: Scalar


class ForecastDynamics(NamedTuple):
    """The state equation and the noise distribution after the sample, in standardised units.

    The noise is Gaussian with variance `squared_scale` if `student_t` is None.
    """

    transition: TermVector
    state_variance: TermVector
    squared_scale: Scalar
    student_t: StudentTNoise | None = None

    def add_noise(
        self, mean: Array, signal_variance: Array, horizon: Array, y_scale: Scalar
    ) -> Normal | StudentT:
        """Return the distribution of a Gaussian signal plus the noise `horizon` periods ahead.

        `mean` and the result are in the data's units, and `signal_variance` is standardised.
        """
        xp = get_namespace(self, mean)
        noise = self.student_t
        if noise is None:
            return Normal(mean, y_scale**2 * (signal_variance + self.squared_scale))
        # A log-normal scale mixture is close to a t with 2 / log_scale_variance degrees of freedom
        # and the same expected precision.
        log_scale_variance = noise.log_scale_variance + horizon * noise.step_variance
        inverse_df = xp.minimum(noise.inverse_df + log_scale_variance / 2, MAX_INVERSE_DF)
        noise_squared_scale = self.squared_scale * xp.exp(noise.inverse_df - inverse_df)
        squared_scale = noise_squared_scale + signal_variance
        df = squared_scale / (inverse_df * noise_squared_scale)
        return StudentT(mean, y_scale * xp.sqrt(squared_scale), df)


@final
class ForecastState(eqx.Module):
    """The posterior of the standardised coefficients in the last period, and their dynamics."""

    mean: TermVector
    covariance: Float[Array, "term term"]
    dynamics: ForecastDynamics
    scaling: Scaling

    @compile_if_traced()
    def predict(self, X: Float[Array, "horizon term"]) -> Normal | StudentT:
        """Return the distribution of `y` in each of the next periods, given their predictors."""
        xp = get_namespace(X)
        X = self.scaling.standardize_predictors(X)
        transition = xp.broadcast_to(self.dynamics.transition, X.shape)
        decay = xp.cumprod(transition, axis=0)
        squared_decay = xp.vstack([xp.ones_like(transition[:1]), decay[:-1] ** 2])
        innovation_weights = xp.cumsum(squared_decay, axis=0)
        loadings = X * decay
        variance = (loadings @ self.covariance * loadings).sum(axis=1)
        variance += (X**2 * innovation_weights) @ self.dynamics.state_variance
        mean = self.scaling.y_centre + self.scaling.y_scale * (loadings @ self.mean)
        horizons = xp.arange(1, len(X) + 1, dtype=X.dtype)
        return self.dynamics.add_noise(mean, variance, horizons, self.scaling.y_scale)

    @compile_if_traced("draw_count")
    def draw_last_coefficients(self, key: PRNGKeyArray, draw_count: int) -> TermDraws:
        """Draw the standardised coefficients of the sample's last period."""
        xp = get_namespace(self)
        eigenvalues, eigenvectors = linalg.compute_eigenpairs(self.covariance)
        root = eigenvectors * xp.sqrt(xp.maximum(eigenvalues, 0))[None] @ eigenvectors.T
        normal_draws = draw_antithetic_normal(key, (draw_count, len(root)), root.dtype)
        return self.mean[None] + normal_draws @ root

    @compile_if_traced()
    def draw_next_coefficients(self, key: PRNGKeyArray, coef: TermDraws) -> TermDraws:
        """Advance each draw of the standardised coefficients by one period."""
        normal_draws = draw_antithetic_normal(key, coef.shape, coef.dtype)
        innovations = self.dynamics.state_variance[None] ** 0.5 * normal_draws
        return self.dynamics.transition[None] * coef + innovations

    @compile_if_traced()
    def predict_given_coefficients(
        self, coef: TermDraws, X: TermDraws, horizon: Scalar
    ) -> Normal | StudentT:
        """Return the distribution of `y` for each draw of the coefficients and the predictors."""
        signal = (self.scaling.standardize_predictors(X) * coef).sum(axis=1)
        mean = self.scaling.y_centre + self.scaling.y_scale * signal
        zeros = get_namespace(signal).zeros_like(signal)
        return self.dynamics.add_noise(mean, zeros, horizon, self.scaling.y_scale)


def read_future_predictors(X: ArrayLike, term_count: int, dtype: np.dtype) -> Array:
    """Return `X` as a finite array of `dtype` with `term_count` columns, or raise."""
    predictors = cast_tree(as_required_array(X, "X"), dtype)
    period_count = len(predictors) if predictors.ndim == 2 else 1
    require_shape("X", predictors, (period_count, term_count))
    message = "The predictor {term} is missing or infinite at {time} of the future. Fill it in."
    enforce_checks([Check(is_not_finite(predictors), message, ("time", "term"))])
    return predictors


def draw_antithetic_normal(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Draw standard normals whose second half along the first axis negates the first half."""
    draw_count = shape[0]
    first_half = draw_normals(key, (math.ceil(draw_count / 2), *shape[1:]), dtype)
    return get_namespace(first_half).concatenate([first_half, -first_half])[:draw_count]


@compile_with_cache()
def draw_mixing_sds(key: PRNGKeyArray, noise: Normal | StudentT) -> Array:
    """Draw the standard deviation of each entry of `noise`, as a scale mixture of normals.

    Antithetic pairs of entries share a chi-square draw.
    """
    if isinstance(noise, Normal):
        return noise.sd
    df = jnp.broadcast_to(noise.df, noise.mean.shape)
    first_half = jax.random.chisquare(key, df[: math.ceil(len(df) / 2)], dtype=df.dtype)
    chi_square = jnp.concatenate([first_half, first_half])[: len(df)]
    return noise.scale * jnp.sqrt(df / chi_square)
