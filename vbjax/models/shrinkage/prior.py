"""The dynamic horseshoe prior of Kowal, Matteson and Ruppert (2019), on standardised data.

The innovation of term j at time t has the variance exp(h_tj). With Z for Z(1/2, 1/2) errors,

    h_t = mu + phi (h_{t-1} - mu) + Z,    mu = log(sigma^2 / (T p)) + Z,    (phi + 1) / 2 ~ Beta.

The first row holds the initial values, and has a separate static horseshoe: h = log(1 / p) + Z.
The process starts in the second row, at mu + Z. The log variance of the noise is constant or, with
stochastic volatility, a random walk; sigma above is then 1.
"""

from typing import NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from vbjax.backend.namespace import get_namespace
from vbjax.models.shrinkage.signal import AbstractSignal
from vbjax.models.standardization import Scaling
from vbjax.statespace.recurrence import shift_forward
from vbjax.typing import Array, Paths, PeriodMask, Scalar, Series, TermVector

MAX_LOG_VARIANCE = 10.0  # the data do not bound h after the last observation
NOISE_PRIOR_SHAPE = 1e-3
NOISE_PRIOR_RATE = 1e-13  # positive, so that noiseless data give finite results

# The starting values are large: an existing kink is retained more easily than a new one is found.
INITIAL_MEAN_OFFSET = 3
INITIAL_PERSISTENCE = 0.6
INITIAL_LOG_VOLATILITY_VARIANCE = -5

Values = Float[Array, "*entry"]


class VarianceParameters(NamedTuple):
    """Every unknown except the paths.

    Attributes
    ----------
    log_variance, process_mean, persistence
        h, mu and phi.
    log_noise_variance
        The log variance of the noise in each period.
    log_volatility_variance
        The log variance of the increments of `log_noise_variance`.
    """

    log_variance: Paths
    process_mean: TermVector
    persistence: TermVector
    log_noise_variance: Series
    log_volatility_variance: Scalar

    def compute_variances(self) -> tuple[Paths, Series]:
        """Return the variances of the innovations and of the noise."""
        xp = get_namespace(self)
        log_variance = xp.minimum(self.log_variance, MAX_LOG_VARIANCE)
        return xp.exp(log_variance), xp.exp(self.log_noise_variance)


@final
class ShrinkageProblem(eqx.Module):
    """The standardised data, with the padding moved last, and the hyperparameters.

    Attributes
    ----------
    period_mask, term_mask
        False for padding.
    row_indices, column_indices
        The index in `signal` of each of the user's rows and columns. A padding row has the index
        of the period before it.
    persistence_shapes
        The shapes of the beta prior on (phi + 1) / 2. None for the static horseshoe, where phi = 0.
    volatility_scale
        The scale of the half-normal prior on the sd of the increments of the log noise variance.
        None if that variance is constant.
    noise_prior
        The shape and rate of the inverse gamma prior on a constant noise variance.
    """

    signal: AbstractSignal
    period_mask: PeriodMask
    term_mask: Bool[Array, " term"]
    row_indices: Int[Array, " time"]
    column_indices: Int[Array, " term"]
    scaling: Scaling
    persistence_shapes: Float[Array, " 2"] | None
    volatility_scale: Scalar | None
    noise_prior: tuple[float, float] = (NOISE_PRIOR_SHAPE, NOISE_PRIOR_RATE)

    @property
    def term_count(self) -> Scalar:
        """The number of terms that are not padding."""
        return self.term_mask.sum(dtype=self.signal.y.dtype)

    @property
    def first_row_mean(self) -> Scalar:
        """The prior mean of h in the first row."""
        term_count = self.term_count
        return -get_namespace(term_count).log(term_count)

    def restore_order(self, paths: Paths) -> Paths:
        """Return `paths` with the rows and columns in the user's order."""
        return paths[self.row_indices][:, self.column_indices]

    def restore_coefficients(self, paths: Paths) -> Paths:
        """Return `paths` in the user's order and in the data's units."""
        return self.scaling.unstandardize_coefficients(self.restore_order(paths))

    def initialize_variances(self) -> VarianceParameters:
        """Return the starting values."""
        xp = get_namespace(self)
        initial_noise = self.signal.compute_initial_log_noise_variance()
        log_noise_variance = xp.full_like(self.signal.y, initial_noise)
        mean = self.compute_prior_location(log_noise_variance) + INITIAL_MEAN_OFFSET
        if self.volatility_scale is not None:
            mean += log_noise_variance[0]
        process_mean = xp.full(self.signal.term_count, mean)
        persistence = 0 if self.persistence_shapes is None else INITIAL_PERSISTENCE
        return VarianceParameters(
            log_variance=self.broadcast_means(process_mean),
            process_mean=process_mean,
            persistence=xp.full_like(process_mean, persistence),
            log_noise_variance=log_noise_variance,
            log_volatility_variance=xp.full_like(mean, INITIAL_LOG_VOLATILITY_VARIANCE),
        )

    def compute_prior_location(self, log_noise_variance: Series) -> Scalar:
        """Return the location of the prior on mu, log(sigma^2 / (T p))."""
        xp = get_namespace(log_noise_variance)
        period_count = self.period_mask.sum(dtype=log_noise_variance.dtype)
        log_sigma_squared = log_noise_variance[0] if self.volatility_scale is None else 0
        return log_sigma_squared - xp.log(period_count * self.term_count)

    def broadcast_means(self, process_mean: TermVector) -> Paths:
        """Return the unconditional mean of h in each row."""
        xp = get_namespace(process_mean)
        first_row = xp.full_like(process_mean, self.first_row_mean)
        later_shape = (len(self.period_mask) - 1, len(process_mean))
        return xp.vstack([first_row, xp.broadcast_to(process_mean, later_shape)])

    def broadcast_persistence(self, persistence: TermVector) -> Paths:
        """Return the autoregressive coefficient of h in each row, which is 0 in the first two."""
        return jnp.where(jnp.arange(len(self.period_mask))[:, None] > 1, persistence[None], 0)

    def compute_shocks(self, parameters: VarianceParameters) -> Paths:
        """Return the Z errors of h."""
        deviations = parameters.log_variance - self.broadcast_means(parameters.process_mean)
        persistence = self.broadcast_persistence(parameters.persistence)
        return deviations - persistence * shift_forward(deviations, 0.0)

    def compute_volatility_variances(self, log_volatility_variance: Scalar) -> Series:
        """Return the variance of each period's increment of the log noise variance."""
        has_increment = self.period_mask & (jnp.arange(len(self.period_mask)) > 0)
        has_volatility = self.volatility_scale is not None
        return jnp.where(has_increment & has_volatility, jnp.exp(log_volatility_variance), 0)

    def compute_mean_log_prior(
        self, process_mean: TermVector, log_noise_variance: Series
    ) -> Scalar:
        """Return the log prior density of mu."""
        errors = process_mean - self.compute_prior_location(log_noise_variance)
        return jnp.where(self.term_mask, compute_z_log_density(errors), 0).sum()

    def compute_persistence_log_prior(self, persistence: Values) -> Values:
        """Return the log prior density of phi, up to a constant."""
        assert self.persistence_shapes is not None
        exponents = self.persistence_shapes - 1
        return exponents[0] * jnp.log1p(persistence) + exponents[1] * jnp.log1p(-persistence)

    def compute_volatility_log_prior(self, log_volatility_variance: Scalar) -> Scalar:
        """Return the log prior density of `log_volatility_variance`, up to a constant."""
        assert self.volatility_scale is not None
        scaled_variance = jnp.exp(log_volatility_variance) / self.volatility_scale**2
        return (log_volatility_variance - scaled_variance) / 2


def compute_z_log_density(values: Values) -> Values:
    """Return the log density of Z(1/2, 1/2), the distribution of a log squared Cauchy variable."""
    return -jax.nn.softplus(values) + values / 2 - float(np.log(np.pi))
