"""The conditionally Gaussian part of the models: a trend, or a regression's coefficient paths.

Each term has a column of innovations, and a trend has one term. The first row of innovations holds
the initial values. Padding comes last, where it is equivalent to missing outcomes.
"""

import abc
from typing import NamedTuple, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Float

from vbjax.backend.namespace import get_namespace
from vbjax.statespace import markov_chain
from vbjax.statespace.smoother import moments
from vbjax.statespace.smoother.system import RegressionSystem, compute_innovation_scores
from vbjax.typing import Array, Paths, PeriodMask, Scalar, Series, TermVector

DIFFUSE_VARIANCE = 100.0  # the prior variance of an unshrunk level, for a standardised outcome
CHI_SQUARE_MEDIAN = 0.455  # with one degree of freedom

# Standard normals, with two rows before the periods' and a column for the noise before the terms'.
PathNormals = Float[Array, "row column"]


class SignalMoments(NamedTuple):
    """The posterior moments of the paths and of their innovations.

    Attributes
    ----------
    innovation_score, innovation_information
        An innovation with prior variance W has the posterior mean W `innovation_score` and the
        posterior variance W - W^2 `innovation_information`.
    leverage
        The weight of each period's outcome in its fitted value.
    """

    mean: Paths
    variance: Paths
    innovation_score: Paths
    innovation_information: Paths
    residual: Series
    leverage: Series


class AbstractSignal(eqx.Module):
    """A standardised outcome, which is 0 where it is missing, and its observation equation.

    In each method, `W` holds the variances of the innovations.
    """

    y: Series
    observed: PeriodMask

    @property
    @abc.abstractmethod
    def term_count(self) -> int:
        """The number of paths."""

    @abc.abstractmethod
    def compute_initial_log_noise_variance(self) -> Scalar:
        """Return a starting value for the log variance of the noise."""

    @abc.abstractmethod
    def compute_log_likelihood(self, W: Paths, noise_variance: Series) -> Scalar:
        """Return the log likelihood, with the paths integrated out."""

    @abc.abstractmethod
    def compute_moments(self, W: Paths, noise_variance: Series) -> SignalMoments:
        """Return the posterior moments."""

    @abc.abstractmethod
    def sample_paths(
        self, W: Paths, noise_variance: Series, normals: PathNormals
    ) -> tuple[Paths, Paths, Series]:
        """Return a posterior draw of the paths, with its innovations and its fitted values."""


@final
class TrendSignal(AbstractSignal):
    """One path, whose differences of order `order` are the innovations."""

    order: int = eqx.field(static=True)

    @property
    def term_count(self) -> int:
        return 1

    def compute_initial_log_noise_variance(self) -> Scalar:
        """Use the median squared second difference, which is robust to jumps and kinks."""
        xp = get_namespace(self)
        y = self.y[xp.argsort(~self.observed, stable=True)]
        is_observed = xp.arange(2, len(y)) < self.observed.sum()
        squares = xp.where(is_observed, xp.diff(y, 2) ** 2, xp.inf)
        median = xp.sort(squares)[is_observed.sum() // 2]
        # A second difference of white noise has 6 times its variance.
        return xp.log(xp.where(median > 1e-12, median / (6 * CHI_SQUARE_MEDIAN), 1e-2))

    def _build_chain(self, W: Paths, noise_variance: Series) -> markov_chain.GaussianChain:
        precision = jnp.where(self.observed, 1 / noise_variance, 0)
        return markov_chain.GaussianChain(
            precision, precision * self.y, W[:, 0], 1.0, DIFFUSE_VARIANCE
        )

    def compute_log_likelihood(self, W: Paths, noise_variance: Series) -> Scalar:
        deviance_at_zero = jnp.log(2 * jnp.pi * noise_variance) + self.y**2 / noise_variance
        log_ratio = markov_chain.compute_log_normalizer(
            self._build_chain(W, noise_variance), self.order
        )
        return log_ratio - jnp.where(self.observed, deviance_at_zero, 0).sum() / 2

    def compute_moments(self, W: Paths, noise_variance: Series) -> SignalMoments:
        chain = self._build_chain(W, noise_variance)
        mean, variance, score, information = markov_chain.smooth_chain(chain, self.order)
        return SignalMoments(
            mean=mean[:, None],
            variance=variance[:, None],
            innovation_score=score[:, None],
            innovation_information=information[:, None],
            residual=jnp.where(self.observed, self.y - mean, 0),
            leverage=variance * chain.precision,
        )

    def sample_paths(
        self, W: Paths, noise_variance: Series, normals: PathNormals
    ) -> tuple[Paths, Paths, Series]:
        path, innovations = markov_chain.sample_chain(
            self._build_chain(W, noise_variance), self.order, normals[:, 1]
        )
        return path[:, None], innovations[:, None], path


@final
class RegressionSignal(AbstractSignal):
    """Random-walk coefficients on `X`. `initial_variance` adds to each initial value's variance."""

    X: Paths
    initial_variance: TermVector

    @property
    def term_count(self) -> int:
        return self.X.shape[1]

    def compute_initial_log_noise_variance(self) -> Scalar:
        return get_namespace(self).asarray(-2, self.y.dtype)

    def build_system(self, W: Paths, noise_variance: Series) -> RegressionSystem:
        """Return the state-space system for the smoother."""
        transition = get_namespace(W).ones_like(W)
        return RegressionSystem(
            self.y,
            self.X,
            self.observed,
            noise_variance,
            transition,
            W,
            None,
            self.initial_variance,
            True,
        )

    def compute_log_likelihood(self, W: Paths, noise_variance: Series) -> Scalar:
        return moments.compute_moments(
            moments.factorize_covariance(self.build_system(W, noise_variance))
        ).log_likelihood

    def compute_moments(self, W: Paths, noise_variance: Series) -> SignalMoments:
        factorization = moments.factorize_covariance(self.build_system(W, noise_variance))
        smoothed = moments.compute_moments(factorization)
        weights = factorization.solve_whitened(factorization.whiten(self.y[:, None]))[:, 0]
        return SignalMoments(
            mean=smoothed.mean,
            variance=smoothed.variance,
            innovation_score=compute_innovation_scores(factorization.system, weights),
            innovation_information=factorization.compute_smoothing_information().innovation,
            residual=jnp.where(self.observed, noise_variance * weights, 0),
            leverage=smoothed.signal_variance / noise_variance,
        )

    def sample_paths(
        self, W: Paths, noise_variance: Series, normals: PathNormals
    ) -> tuple[Paths, Paths, Series]:
        factorization = moments.factorize_covariance(self.build_system(W, noise_variance))
        initial_values, innovations = moments.sample_innovations(factorization, normals[1:, None])
        innovations = innovations[:, 0]
        paths = initial_values + innovations.cumsum(axis=0)
        return paths, innovations, (self.X * paths).sum(axis=1)
