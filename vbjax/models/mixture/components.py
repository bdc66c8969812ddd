"""The E-step and the M-step of a Gaussian mixture, on its sufficient statistics.

The features of a row x are 1, x and the distinct products of two entries of x. Each component's log
joint density is linear in them, with its natural parameters as coefficients. An E-step is therefore
two matrix products: natural parameters by features, and responsibilities by features. EM and VB
differ only in the natural parameters that they compute from the statistics.
"""

import functools
import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from vbjax.backend import linalg
from vbjax.backend.control_flow import scan
from vbjax.backend.namespace import get_namespace, get_special_namespace, is_eager, stop_gradient
from vbjax.typing import Array, Scalar

Statistics = Float[Array, "component feature"]
"""The responsibility-weighted sums of the features. The first column is the expected row count."""
NaturalParameters = Float[Array, "component feature"]
PerComponent = Float[Array, " component"]
PerSeries = Float[Array, " series"]
Means = Float[Array, "component series"]
Matrices = Float[Array, "component series series"]
Features = Float[Array, "feature row"]
Responsibilities = Float[Array, "component row"]

MAX_BLOCK_SIZE = 1024  # rows; the features of a block stay in the CPU cache
LOG_PI = float(np.log(np.pi))
LOG_2_PI = float(np.log(2 * np.pi))


class RowBlocks(NamedTuple):
    """Standardised rows in blocks. `row_weights` is 1 for an observation and 0 for padding."""

    x: Float[Array, "block series row"]
    row_weights: Float[Array, "block row"]


class MixturePrior(NamedTuple):
    """A Dirichlet prior on the weights, and a normal-Wishart prior on each mean and precision.

    The prior mean is zero, with the weight of `mean_count` rows. `scatter_diagonal` is the diagonal
    of the Wishart's inverse scale matrix, and its degrees of freedom are the dimension plus 2.
    """

    concentration: Scalar
    mean_count: Scalar
    scatter_diagonal: PerSeries


class ComponentMoments(NamedTuple):
    """Each component's expected row count, mean and scatter matrix, including any prior's part."""

    row_count: PerComponent
    mean: Means
    scatter: Matrices


def split_into_blocks(
    x: Float[Array, "row series"], row_weights: Float[Array, " row"]
) -> RowBlocks:
    """Return the rows in equal blocks of at most `MAX_BLOCK_SIZE`, padded with zero weights."""
    xp = get_namespace(x)
    row_count, dimension = x.shape
    block_count = math.ceil(row_count / MAX_BLOCK_SIZE)
    block_size = math.ceil(row_count / block_count)
    padding = -row_count % block_size
    blocks = xp.pad(x, ((0, padding), (0, 0))).reshape(-1, block_size, dimension)
    return RowBlocks(blocks.mT.copy(), xp.pad(row_weights, (0, padding)).reshape(-1, block_size))


def get_variance_floor(dtype: np.dtype) -> float:
    """Return the variance that is added to each row, so that no covariance is singular."""
    return float(np.finfo(dtype).eps) ** 0.5 / 10


def count_features(dimension: int) -> int:
    """Return the number of features of a row, which is also that of a component's parameters."""
    return (dimension + 1) * (dimension + 2) // 2


def _get_dimension(statistics: Statistics) -> int:
    """Invert `count_features`."""
    return int((2 * statistics.shape[1]) ** 0.5) - 1


_get_feature_indices = functools.cache(np.triu_indices)


def compute_features(x: Float[Array, "series row"]) -> Features:
    """Return the upper triangle of (1, x)(1, x)' for each row, with the variance floor added."""
    xp = get_namespace(x)
    augmented = xp.vstack([xp.ones_like(x[0]), x])
    first, second = _get_feature_indices(len(augmented))
    is_square = (first == second) & (first > 0)
    floor = get_variance_floor(x.dtype) * is_square.astype(x.dtype)
    return augmented[first] * augmented[second] + floor[:, None]


def compute_moments(statistics: Statistics, prior: MixturePrior | None) -> ComponentMoments:
    """Return the moments of each component.

    Without a `prior`, a negligible standard normal pseudo-count keeps an empty component finite.
    """
    xp = get_namespace(statistics)
    dimension = _get_dimension(statistics)
    feature_indices = np.zeros((dimension + 1, dimension + 1), int)
    feature_indices[_get_feature_indices(dimension + 1)] = np.arange(statistics.shape[1])
    products = statistics[:, np.maximum(feature_indices, feature_indices.T)]
    if prior is None:
        floor = get_variance_floor(statistics.dtype)
        count = products[:, 0, 0] + floor
        scatter_diagonal = xp.full(dimension, floor, statistics.dtype)
    else:
        count = products[:, 0, 0] + prior.mean_count
        scatter_diagonal = prior.scatter_diagonal
    mean = products[:, 0, 1:] / count[:, None]
    scatter = products[:, 1:, 1:] - count[:, None, None] * mean[:, :, None] * mean[:, None]
    return ComponentMoments(count, mean, scatter + xp.diag(scatter_diagonal)[None])


def _compute_half_log_determinant(cholesky: Matrices) -> PerComponent:
    return get_namespace(cholesky).log(cholesky.diagonal(axis1=1, axis2=2)).sum(axis=1)


def compute_natural_parameters(
    constant: PerComponent, mean: Means, scatter: Matrices, degrees: PerComponent
) -> NaturalParameters:
    """Return the coefficients on the features of a Gaussian log density.

    It is `constant` - (log|scatter| + `degrees` (x - mean)' scatter^-1 (x - mean)) / 2.
    """
    xp = get_namespace(scatter)
    cholesky = linalg.cholesky_or_nan(scatter)
    whitener = linalg.invert_lower(cholesky) * xp.sqrt(degrees)[:, None, None]
    affine_whitener = xp.concatenate([-whitener @ mean[:, :, None], whitener], axis=2)
    quadratic_form = affine_whitener.mT @ affine_whitener
    first, second = _get_feature_indices(quadratic_form.shape[2])
    multipliers = np.where(first == second, 0.5, 1).astype(mean.dtype)
    parameters = -quadratic_form[:, first, second] * multipliers[None]
    return add_to_constant(parameters, constant - _compute_half_log_determinant(cholesky))


def add_to_constant(parameters: NaturalParameters, values: PerComponent) -> NaturalParameters:
    """Return `parameters` with `values` added to each component's log density."""
    return parameters + values[:, None] * np.eye(1, parameters.shape[1], dtype=parameters.dtype)


def compute_wishart_degrees(statistics: Statistics) -> PerComponent:
    """Return the degrees of freedom of each component's Wishart posterior."""
    return statistics[:, 0] + _get_dimension(statistics) + 2


def compute_bartlett_degrees(statistics: Statistics) -> Float[Array, "component series"]:
    """Return the chi-squared degrees of freedom in each Wishart's Bartlett decomposition."""
    offsets = np.arange(_get_dimension(statistics), dtype=statistics.dtype)
    return compute_wishart_degrees(statistics)[:, None] - offsets[None]


def run_m_step(
    statistics: Statistics, prior: MixturePrior | None, row_count: Scalar | None = None
) -> NaturalParameters:
    """Return the maximum likelihood natural parameters or, with a `prior`, their posterior mean.

    Without a `prior`, the weights are fractions of `row_count`, by default the components' total.
    """
    xp = get_namespace(statistics)
    count, mean, scatter = compute_moments(statistics, prior)
    dimension = _get_dimension(statistics)
    if prior is None:
        weights = count / (count.sum() if row_count is None else row_count)
        constant = xp.log(weights) + dimension * xp.log(count / (2 * xp.pi)) / 2
        return compute_natural_parameters(constant, mean, scatter, count)
    digamma = get_special_namespace(statistics).digamma
    dirichlet_shapes = statistics[:, 0] + prior.concentration
    expected_log_weight = digamma(dirichlet_shapes) - digamma(dirichlet_shapes.sum())
    multivariate_digamma = digamma(compute_bartlett_degrees(statistics) / 2).sum(axis=1)
    constant = expected_log_weight + (multivariate_digamma - dimension * (1 / count + LOG_PI)) / 2
    return compute_natural_parameters(constant, mean, scatter, compute_wishart_degrees(statistics))


def _compute_log_normalizer(statistics: Statistics, prior: MixturePrior) -> Scalar:
    """Return the log normalising constant of the Dirichlet and normal-Wishart posterior."""
    xp = get_namespace(statistics)
    gammaln = get_special_namespace(statistics).gammaln
    count, _, scatter = compute_moments(statistics, prior)
    degrees = compute_wishart_degrees(statistics)
    dirichlet_shapes = statistics[:, 0] + prior.concentration
    multivariate_gammaln = gammaln(compute_bartlett_degrees(statistics) / 2).sum(axis=1)
    by_component = gammaln(dirichlet_shapes) + multivariate_gammaln
    by_component -= degrees * _compute_half_log_determinant(linalg.cholesky_or_nan(scatter))
    by_component -= _get_dimension(statistics) * (xp.log(count) + degrees * LOG_PI) / 2
    return by_component.sum() - gammaln(dirichlet_shapes.sum())


def compute_kl_divergence(
    statistics: Statistics, parameters: NaturalParameters, prior: MixturePrior
) -> Scalar:
    """Return the KL divergence of the posterior given `statistics` from the `prior`.

    It is the expected log likelihood minus the log evidence.
    """
    return (
        (statistics * parameters).sum()
        - _compute_log_normalizer(statistics, prior)
        + _compute_log_normalizer(get_namespace(statistics).zeros_like(statistics), prior)
    )


def compute_responsibilities(
    parameters: Float[Array, "*run component feature"], features: Features
) -> tuple[Float[Array, "*run component row"], Float[Array, "*run row"]]:
    """Return each component's posterior probability for each row, and each row's log density."""
    xp = get_namespace(parameters, features)
    log_joint = parameters.reshape(-1, len(features)) @ features
    log_joint = log_joint.reshape(*parameters.shape[:-1], -1)
    max_log_joint = stop_gradient(log_joint.max(axis=-2))
    log_joint -= max_log_joint[..., None, :]
    # Products of subnormal numbers are many times slower.
    scaled_joint = xp.exp(xp.maximum(log_joint, np.log(np.finfo(features.dtype).tiny) / 4))
    scaled_density = scaled_joint.sum(axis=-2)
    scaled_joint /= scaled_density[..., None, :]
    return scaled_joint, max_log_joint + xp.log(scaled_density)


def run_e_step(blocks: RowBlocks, parameters: NaturalParameters) -> tuple[Statistics, Scalar]:
    """Return the expected sufficient statistics, and the total log density."""
    xp = get_namespace(blocks, parameters)

    def add_block(
        totals: tuple[Array, Array], block: RowBlocks
    ) -> tuple[tuple[Array, Array], None]:
        statistics, log_density = totals
        features = compute_features(block.x)
        responsibilities, row_log_densities = compute_responsibilities(parameters, features)
        statistics = statistics + (responsibilities * block.row_weights[None]) @ features.T
        log_density = log_density + row_log_densities @ block.row_weights
        return (statistics, log_density), None

    zeros = xp.zeros_like(parameters), xp.zeros((), parameters.dtype)
    return scan(xp, add_block if is_eager(xp) else jax.checkpoint(add_block), zeros, blocks)[0]
