"""Separate treatment of a nearly diffuse initial state, which would cause cancellation.

Write the diffuse part of b_0 as P_0^(1/2) e, with e standard normal. Given e, the smoother is well
conditioned and its mean is linear in e, and the posterior of e is that of a ridge regression. The
uncertainty of e then adds a sum of squares to each variance, so nothing cancels.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from vbjax.backend import linalg
from vbjax.backend.control_flow import scan
from vbjax.backend.indexing import find_largest, set_at
from vbjax.backend.namespace import get_namespace, is_eager, stop_gradient
from vbjax.statespace.recurrence import shift_forward, solve_recurrence
from vbjax.statespace.smoother.moments import (
    Factorization,
    Moments,
    compute_gaussian_log_likelihood,
    compute_prior_residuals,
)
from vbjax.statespace.smoother.system import RegressionSystem, compute_mean_path
from vbjax.typing import Array, Paths, Scalar, TermVector

DirectionVector = Float[Array, " direction"]


class DiffusePosterior(NamedTuple):
    """The posterior of e, in coordinates in which it is N(`mean`, I).

    A unit change in a coordinate changes b_0 by a column of `initial_effects`, and the weights
    S^-1 y by a column of `weight_effects`.
    """

    mean: DirectionVector
    initial_effects: Float[Array, "term direction"]
    weight_effects: Float[Array, "time direction"]
    log_likelihood: Scalar

    def compute_path_effects(
        self, system: RegressionSystem, coordinates: Float[Array, "draw direction"]
    ) -> Float[Array, "time draw term"]:
        """Return the contribution of e to b_1..T, at each row of `coordinates`."""
        _, paths = compute_mean_path(
            system, self.weight_effects @ coordinates.T, coordinates @ self.initial_effects.T
        )
        return paths


def _compute_initial_loadings(system: RegressionSystem) -> Paths:
    """Return the derivative of E(y | b_0) with respect to b_0."""
    zeros = get_namespace(system.X).zeros_like(system.X)
    return system.masked_X * solve_recurrence(system.transition, zeros, 1.0)


def _get_max_variance_ratio(dtype: np.dtype) -> float:
    """Return the largest ratio of prior to posterior variance that is not treated as diffuse.

    Subtraction loses up to the square of this ratio, in units in the last place.
    """
    return float(np.finfo(dtype).eps) ** -0.2


def may_be_diffuse(initial_variance: Array, transition: Array, state_variance: Array) -> bool:
    """Return whether `split_diffuse_variance` can find a diffuse term for some data.

    The arguments are the concrete values of P_0, F_1 and W_1.
    """
    threshold = _get_max_variance_ratio(initial_variance.dtype) * state_variance
    return bool((initial_variance * transition**2 > threshold).any())


def split_diffuse_variance(system: RegressionSystem) -> tuple[RegressionSystem, TermVector]:
    """Return `system` with its diffuse initial variances set to zero, and those variances."""
    xp = get_namespace(system)
    state_contribution = (system.masked_X**2 * system.state_variance).sum(axis=1)
    one_step_variance = system.masked_variance + state_contribution
    information = (_compute_initial_loadings(system) ** 2 / one_step_variance[:, None]).sum(axis=0)
    # y depends on b_0 only through b_1, so the first innovation bounds the information on b_0.
    squared_transition = system.transition[0] ** 2
    information *= squared_transition / xp.where(
        squared_transition > 0, squared_transition + system.state_variance[0] * information, 1
    )
    variance_ratio = stop_gradient(system.initial_variance * information)
    # Beyond T terms the posterior also stays diffuse, so nothing cancels.
    candidates = find_largest(variance_ratio, min(system.X.shape))
    is_diffuse = set_at(xp.zeros(len(variance_ratio), bool), candidates, True)
    is_diffuse &= variance_ratio > _get_max_variance_ratio(variance_ratio.dtype)
    diffuse_variance = xp.where(is_diffuse, system.initial_variance, 0)
    remaining_variance = xp.where(is_diffuse, 0, system.initial_variance)
    return dataclasses.replace(system, initial_variance=remaining_variance), diffuse_variance


def compute_diffuse_posterior(
    factorization: Factorization, diffuse_variance: TermVector
) -> DiffusePosterior:
    """Return the posterior of e, by ridge regression of the whitened residuals on its loadings."""
    system = factorization.system
    direction_count = min(system.X.shape)
    xp = get_namespace(system)
    if is_eager(xp):
        direction_count = max(int(np.count_nonzero(diffuse_variance)), 1)
    terms = find_largest(diffuse_variance, direction_count)
    variance = diffuse_variance[terms]
    # The inner `where` keeps the derivative of the square root finite at zero.
    sd = xp.where(variance > 0, xp.sqrt(xp.where(variance > 0, variance, 1)), 0)
    loadings = _compute_initial_loadings(system)[:, terms] * sd[None]
    whitened = factorization.whiten(xp.column_stack([compute_prior_residuals(system), loadings]))

    # The prior of e enters as additional rows of the regression.
    design = xp.vstack([whitened[:, 1:], xp.eye(direction_count, dtype=sd.dtype)])
    response = xp.pad(whitened[:, 0], (0, direction_count))
    whitener = linalg.compute_gram_whitener(design)
    basis = design @ whitener.T
    mean = response @ basis

    initial_effects = xp.zeros((len(diffuse_variance), direction_count), sd.dtype)
    log_determinant = factorization.compute_log_determinant() - 2 * xp.log(xp.diag(whitener)).sum()
    sum_of_squares = ((response - basis @ mean) ** 2).sum()
    return DiffusePosterior(
        mean=mean,
        initial_effects=set_at(initial_effects, terms, sd[:, None] * whitener.T),
        weight_effects=-factorization.solve_whitened(basis[: len(system.y)]),
        log_likelihood=compute_gaussian_log_likelihood(system, log_determinant, sum_of_squares),
    )


def marginalize_diffuse_state(
    factorization: Factorization, conditional: Moments, diffuse_variance: TermVector
) -> Moments:
    """Return the moments with e integrated out, from the `conditional` moments given e = 0."""
    system = factorization.system
    posterior = compute_diffuse_posterior(factorization, diffuse_variance)

    def add_direction(total: Moments, inputs: tuple[Array, ...]) -> tuple[Moments, None]:
        coordinate_mean, weight_effect, initial_effect = inputs
        initial_state, path = compute_mean_path(system, weight_effect, initial_effect)
        total = Moments(
            mean=total.mean + coordinate_mean * path,
            variance=total.variance + path**2,
            lag_covariance=total.lag_covariance + path * shift_forward(path, initial_state),
            signal_variance=total.signal_variance + (system.X * path).sum(axis=1) ** 2,
            log_likelihood=posterior.log_likelihood,
        )
        return total, None

    directions = (posterior.mean, posterior.weight_effects.T, posterior.initial_effects.T)
    marginal, _ = scan(get_namespace(system), add_direction, conditional, directions)
    return marginal
