"""The prior of one predictor's coefficients, and their Gaussian posterior under a quadratic site.

Each block of penalized coefficients (a spline's curvature, or a grouping's intercepts) is
N(0, s^2) with a separate s. The variational factor of s^2 is an inverse gamma whose shape is fixed
by the prior, so one number describes it: `log_precision`, which is log E[1 / s^2]. The terms of
the ELBO that depend on it are

    -exp(log_precision) E[sum of squares] / 2 + compute_hyperprior_terms(log_precision).
"""

import dataclasses
import functools
import math
from typing import NamedTuple, final

import jax
import numpy as np
from jaxtyping import Float

from vbjax.backend.namespace import get_namespace, get_special_namespace
from vbjax.models.splines.arrowhead import (
    ArrowheadMatrix,
    LowRankCovariance,
    Vector,
    invert_arrowhead,
)
from vbjax.typing import Array, Scalar

HYPERPRIORS = ("half-cauchy", "inverse-gamma", "empirical")

BlockValues = Float[Array, " block"]


class GaussianFactor(NamedTuple):
    """The variational factor of the coefficients. Its precision is `information` plus the prior's.

    `log_determinant` is that of `covariance`.
    """

    mean: Vector
    covariance: LowRankCovariance
    log_determinant: Scalar
    information: ArrowheadMatrix
    log_precision: BlockValues


class Site(NamedTuple):
    """A quadratic log likelihood, given by its gradient and negative Hessian at `center`."""

    center: Vector
    gradient: Vector
    information: ArrowheadMatrix


def make_zero_factor(information: ArrowheadMatrix, log_precision: BlockValues) -> GaussianFactor:
    """Return a point mass at zero, as the initial value of an iteration."""
    xp = get_namespace(information, log_precision)
    head_size = len(information.head)
    mean = xp.zeros(head_size + len(information.tail), log_precision.dtype)
    covariance = LowRankCovariance(xp.zeros((len(mean), head_size), mean.dtype), mean)
    return GaussianFactor(mean, covariance, mean[0], information, log_precision)


@functools.lru_cache(maxsize=8)
def _build_indicators(
    blocks: tuple[tuple[int, int], ...], size: int, dtype: np.dtype
) -> np.ndarray:
    bounds = np.array(blocks, int).reshape(-1, 2)
    index = np.arange(size)[None]
    return ((bounds[:, :1] <= index) & (index < bounds[:, 1:])).astype(dtype)


# Not an Equinox module, whose every method call costs more than these small NumPy operations.
@final
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CoefficientPrior:
    """The prior of `size` standardized coefficients.

    Attributes
    ----------
    hyperprior
        The prior of each variance component, one of `HYPERPRIORS`.
    blocks
        The start and stop index of the coefficients that share each variance component.
    unpenalized_sd
        The prior standard deviation of the coefficients that are in no block.
    scale
        The scale of the half-Cauchy hyperprior.
    shape, rate
        The parameters of the inverse-gamma hyperprior.
    """

    hyperprior: str = dataclasses.field(metadata={"static": True})
    blocks: tuple[tuple[int, int], ...] = dataclasses.field(metadata={"static": True})
    size: int = dataclasses.field(metadata={"static": True})
    unpenalized_sd: float = dataclasses.field(metadata={"static": True})
    scale: Scalar
    shape: Scalar
    rate: Scalar

    @property
    def is_empirical(self) -> bool:
        """Whether the variance components are empirical Bayes point estimates."""
        return self.hyperprior == "empirical"

    @property
    def block_indicators(self) -> np.ndarray:
        """The (block, coefficient) matrix that is 1 where a block contains a coefficient."""
        return _build_indicators(self.blocks, self.size, self.scale.dtype)

    def compute_precision(self, log_precision: BlockValues) -> Vector:
        """Return the prior precision of each coefficient."""
        indicators = self.block_indicators
        unpenalized_precision = (1 - indicators.sum(axis=0)) / self.unpenalized_sd**2
        return get_namespace(log_precision).exp(log_precision) @ indicators + unpenalized_precision

    def compute_hyperprior_terms(self, log_precision: BlockValues) -> Scalar:
        """Return the terms of the ELBO that contain no coefficient, including constants."""
        xp = get_namespace(self.scale, log_precision)
        gammaln = get_special_namespace(self.scale, log_precision).gammaln
        block_sizes = self.block_indicators.sum(axis=1)
        terms = block_sizes * log_precision / 2
        if not self.is_empirical:
            prior_shape = 0.5 if self.hyperprior == "half-cauchy" else self.shape
            shape = prior_shape + block_sizes / 2
            terms += prior_shape * log_precision + gammaln(shape) + shape * (1 - xp.log(shape))
        if self.hyperprior == "half-cauchy":
            # s^2 | z ~ IG(1/2, 1/z) and z ~ IG(1/2, 1/scale^2), at the optimal factor of z.
            log_scale = xp.log(self.scale)
            terms -= xp.logaddexp(log_precision, -2 * log_scale) + log_scale + math.log(math.pi)
        elif self.hyperprior == "inverse-gamma":
            terms += self.shape * xp.log(self.rate) - gammaln(self.shape)
            terms -= self.rate * xp.exp(log_precision)
        unpenalized_count = float(self.size - block_sizes.sum())
        return terms.sum() - unpenalized_count * math.log(self.unpenalized_sd)

    def differentiate_hyperprior(
        self, log_precision: BlockValues
    ) -> tuple[BlockValues, BlockValues]:
        """Return the gradient of `compute_hyperprior_terms`, and the diagonal of its Hessian."""
        xp = get_namespace(self.scale, log_precision)
        half_sizes = xp.asarray(self.block_indicators.sum(axis=1) / 2)
        if self.is_empirical:
            return half_sizes, xp.zeros_like(log_precision)
        if self.hyperprior == "half-cauchy":
            weight = 1 / (1 + xp.exp(-log_precision) / self.scale**2)
            return half_sizes + 0.5 - weight, weight * (weight - 1)
        penalty = self.rate * xp.exp(log_precision)
        return half_sizes + self.shape - penalty, -penalty

    def compute_factor(self, site: Site, log_precision: BlockValues) -> GaussianFactor:
        """Return the posterior of the coefficients under `site`.

        The mean is computed as a step from `site.center`, so rounding errors do not accumulate.
        """
        precision = self.compute_precision(log_precision)
        covariance, log_determinant = invert_arrowhead(site.information, precision)
        mean = site.center + covariance.multiply_vector(site.gradient - precision * site.center)
        return GaussianFactor(mean, covariance, log_determinant, site.information, log_precision)

    def recover_site(self, factor: GaussianFactor) -> Site:
        """Return the site whose posterior is `factor`."""
        gradient = self.compute_precision(factor.log_precision) * factor.mean
        return Site(factor.mean, gradient, factor.information)

    def compute_negative_kl(self, factor: GaussianFactor) -> Scalar:
        """Return the ELBO of `factor` without the expected log likelihood."""
        second_moments = factor.mean**2 + factor.covariance.variance
        penalty = self.compute_precision(factor.log_precision) @ second_moments
        gaussian_terms = (self.size + factor.log_determinant - penalty) / 2
        return gaussian_terms + self.compute_hyperprior_terms(factor.log_precision)

    def compute_log_evidence(self, site: Site, factor: GaussianFactor) -> Scalar:
        """Return the ELBO under `site` at its posterior `factor`, up to a term in `site` only."""
        penalty_gradient = self.compute_precision(factor.log_precision) * site.center
        improvement = (site.gradient - penalty_gradient) @ (factor.mean - site.center)
        quadratic_form = improvement - penalty_gradient @ site.center
        gaussian_terms = (quadratic_form + factor.log_determinant) / 2
        return gaussian_terms + self.compute_hyperprior_terms(factor.log_precision)

    def compute_degrees_of_freedom(self, factor: GaussianFactor) -> Vector:
        """Return the effective degrees of freedom of each coefficient, between 0 and 1."""
        return 1 - self.compute_precision(factor.log_precision) * factor.covariance.variance
