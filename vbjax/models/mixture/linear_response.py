"""The posterior of a variational mixture, with the linear response correction.

Mean-field VB ignores the dependence between the parameters and the rows' assignments, so it
underestimates the posterior variance where components overlap. Linear response corrects that
(Giordano, Broderick and Jordan, 2015). Let V be the covariance under q of the natural parameters,
and C that of the sufficient statistics over the assignments. The statistics then have covariance
(C^-1 - V)^-1, which the delta method propagates to the outputs.
"""

from typing import final

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float, PRNGKeyArray

from vbjax.backend import linalg
from vbjax.backend.control_flow import scan
from vbjax.backend.conversion import copy_to_host
from vbjax.backend.namespace import get_namespace
from vbjax.backend.programs import compile_with_cache
from vbjax.models.mixture.components import (
    MixturePrior,
    NaturalParameters,
    PerSeries,
    RowBlocks,
    Statistics,
    compute_bartlett_degrees,
    compute_features,
    compute_moments,
    compute_responsibilities,
    run_m_step,
)
from vbjax.posterior.marginals import Covariance, Marginal, Normal, Share
from vbjax.posterior.outputs import AbstractJointDistribution, Posterior
from vbjax.typing import Array

SquareMatrix = Float[Array, "statistic statistic"]
Outputs = dict[str, Array]

MAX_STATISTICS = 3000
# The fraction of the complete-data information that is kept in an unidentified direction.
MIN_INFORMATION_FRACTION = 1e-3
JITTER = 1e-10


def _compute_assignment_covariance(
    blocks: RowBlocks, parameters: NaturalParameters
) -> SquareMatrix:
    """Return C, the covariance of the flattened statistics over the rows' assignments."""
    xp = get_namespace(blocks, parameters)
    component_count, feature_count = parameters.shape

    def add_block(total: SquareMatrix, block: RowBlocks) -> tuple[SquareMatrix, None]:
        features = compute_features(block.x)
        responsibilities, _ = compute_responsibilities(parameters, features)
        responsibilities *= block.row_weights[None]
        row_means = (responsibilities[:, None] * features[None]).reshape(parameters.size, -1)
        second_moment = row_means @ features.T
        second_moment = second_moment.reshape(component_count, feature_count, 1, feature_count)
        second_moment = (
            second_moment * xp.eye(component_count, dtype=features.dtype)[:, None, :, None]
        )
        return total + second_moment.reshape(total.shape) - row_means @ row_means.T, None

    zeros = xp.zeros((parameters.size, parameters.size), parameters.dtype)
    return scan(xp, add_block, zeros, blocks)[0]


def _compute_covariance_factor(
    C: SquareMatrix, statistics: Statistics, prior: MixturePrior
) -> SquareMatrix:
    """Return F with F F' = (C^-1 - V)^-1, the covariance of the flattened statistics."""
    V = jax.jacfwd(run_m_step)(statistics, prior).reshape(statistics.size, -1)
    inverse_sd = V.diagonal() ** -0.5
    correlation = V * jnp.outer(inverse_sd, inverse_sd)
    cholesky = linalg.cholesky(correlation + JITTER * jnp.eye(len(V), dtype=V.dtype))
    cholesky /= inverse_sd[:, None]
    missing_information, eigenvectors = linalg.compute_eigenpairs(cholesky.T @ C @ cholesky)
    missing_information = jnp.clip(missing_information, 0, 1 - MIN_INFORMATION_FRACTION)
    scales = jnp.sqrt(missing_information / (1 - missing_information))
    return linalg.invert_lower(cholesky).T @ eigenvectors * scales[None]


def _compute_mean_field_moments(
    statistics: Statistics, prior: MixturePrior
) -> tuple[Outputs, Outputs]:
    """Return the means and the variances of the outputs under q, for standardised data."""
    count, mean, scatter = compute_moments(statistics, prior)
    dirichlet_shapes = statistics[:, 0] + prior.concentration
    weights = dirichlet_shapes / dirichlet_shapes.sum()
    # The inverse Wishart's degrees of freedom, minus the dimension, minus 1.
    divisor = (statistics[:, 0] + 1)[:, None, None]
    covariance = scatter / divisor
    diagonal = covariance.diagonal(axis1=1, axis2=2)
    numerator = (divisor + 2) * covariance**2 + divisor * diagonal[:, :, None] * diagonal[:, None]
    variances = {
        "weights": weights * (1 - weights) / (dirichlet_shapes.sum() + 1),
        "means": diagonal / count[:, None],
        "covariances": numerator / ((divisor + 1) * jnp.maximum(divisor - 2, 1)),
    }
    return {"weights": weights, "means": mean, "covariances": covariance}, variances


def _compute_responses(
    statistics: Statistics, prior: MixturePrior, covariance_factor: SquareMatrix
) -> Outputs:
    """Return the derivative of each output's mean along each column of `covariance_factor`."""
    _, differentiate = jax.linearize(
        lambda statistics: _compute_mean_field_moments(statistics, prior)[0], statistics
    )
    return jax.vmap(differentiate)(covariance_factor.T.reshape(-1, *statistics.shape))


@final
class MixtureJointDistribution(AbstractJointDistribution):
    """Draws from q, each shifted by a draw of the linear response.

    The shift is applied to the log weights and to a factor of each covariance, so the weights stay
    in the simplex and the covariances stay positive semidefinite.
    """

    statistics: Statistics
    prior: MixturePrior
    covariance_factor: SquareMatrix
    center: PerSeries
    scale: PerSeries

    def sample(self, key: PRNGKeyArray, draws: int) -> Outputs:
        count, mean, scatter = compute_moments(self.statistics, self.prior)
        dtype = mean.dtype
        output_means, _ = _compute_mean_field_moments(self.statistics, self.prior)
        responses = _compute_responses(self.statistics, self.prior, self.covariance_factor)
        dirichlet_shapes = self.statistics[:, 0] + self.prior.concentration
        bartlett_degrees = compute_bartlett_degrees(self.statistics)
        scatter_cholesky = linalg.cholesky(scatter)
        identity = jnp.eye(mean.shape[1], dtype=dtype)[None]
        whitener = linalg.invert_lower(linalg.cholesky(output_means["covariances"]))
        # Shifting a factor adds a term that is quadratic in the shift, with this expectation.
        whitened_responses = whitener[None] @ responses["covariances"]
        quadratic_bias = (whitened_responses.mT @ whitened_responses).sum(axis=0) / 4

        def sample_outputs(key: PRNGKeyArray) -> Outputs:
            shift_key, weight_key, lower_key, diagonal_key, mean_key = jax.random.split(key, 5)
            normals = jax.random.normal(shift_key, (len(self.covariance_factor),), dtype)
            shifts = {name: jnp.tensordot(normals, responses[name], 1) for name in responses}
            log_gammas = jax.random.loggamma(weight_key, dirichlet_shapes, dtype=dtype)
            chi_squares = jax.random.chisquare(diagonal_key, bartlett_degrees, dtype=dtype)
            bartlett = jnp.tril(jax.random.normal(lower_key, scatter.shape, dtype), -1)
            bartlett += identity * jnp.sqrt(chi_squares)[:, None]
            factor = scatter_cholesky @ linalg.invert_lower(bartlett).mT
            mean_noise = factor @ jax.random.normal(mean_key, (*mean.shape, 1), dtype)
            factor += (shifts["covariances"] - quadratic_bias) @ whitener.mT @ whitener @ factor / 2
            means = mean + shifts["means"] + mean_noise[:, :, 0] / jnp.sqrt(count)[:, None]
            return {
                "weights": jax.nn.softmax(log_gammas + shifts["weights"] / output_means["weights"]),
                "means": self.center[None] + self.scale[None] * means,
                "covariances": factor @ factor.mT * jnp.outer(self.scale, self.scale)[None],
            }

        return lax.map(sample_outputs, jax.random.split(key, draws))


def build_variational_posterior(
    blocks: RowBlocks,
    statistics: Statistics,
    prior: MixturePrior,
    center: PerSeries,
    scale: PerSeries,
) -> Posterior:
    """Return the corrected posterior, for data that were standardised by `center` and `scale`."""
    C = _compute_assignment_covariance(blocks, run_m_step(statistics, prior))
    return copy_to_host(_build_corrected_posterior(C, statistics, prior, center, scale))


@compile_with_cache()
def _build_corrected_posterior(
    C: SquareMatrix,
    statistics: Statistics,
    prior: MixturePrior,
    center: PerSeries,
    scale: PerSeries,
) -> Posterior:
    covariance_factor = _compute_covariance_factor(C, statistics, prior)
    means, variances = _compute_mean_field_moments(statistics, prior)
    for name, responses in _compute_responses(statistics, prior, covariance_factor).items():
        variances[name] += (responses**2).sum(axis=0)
    covariance_scale = jnp.outer(scale, scale)[None]
    marginals: dict[str, Marginal] = {
        "weights": Share(means["weights"], variances["weights"]),
        "means": Normal(
            center[None] + scale[None] * means["means"], scale[None] ** 2 * variances["means"]
        ),
        "covariances": Covariance(
            covariance_scale * means["covariances"], covariance_scale**2 * variances["covariances"]
        ),
    }
    joint = MixtureJointDistribution(statistics, prior, covariance_factor, center, scale)
    return Posterior(marginals, joint)
