"""Posterior moments and draws, from either factorisation of the covariance S of y."""

import math
from typing import Literal, NamedTuple

from jaxtyping import Float

from vbjax.backend.namespace import get_namespace
from vbjax.errors import InputError
from vbjax.statespace.recurrence import solve_recurrence
from vbjax.statespace.smoother.kalman import KalmanFactorization, choose_block_length
from vbjax.statespace.smoother.observation_space import DenseFactorization
from vbjax.statespace.smoother.system import (
    RegressionSystem,
    broadcast_over_draws,
    compute_innovation_means,
    compute_mean_path,
    compute_variance_path,
)
from vbjax.typing import Array, Paths, Scalar, Series

Form = Literal["auto", "state", "observation"]
Factorization = DenseFactorization | KalmanFactorization

MAX_DESIGN_CELLS = 20_000_000
MAX_WORKSPACE_FLOATS = 1_000_000_000


class Moments(NamedTuple):
    """The smoothed moments. `signal_variance` is Var(x_t'b_t | y), or 0 where y is missing."""

    mean: Paths
    variance: Paths
    lag_covariance: Paths
    signal_variance: Series
    log_likelihood: Scalar


def choose_form(period_count: int, term_count: int, form: Form = "auto") -> Form:
    """Return `form` or, for "auto", the faster form at this shape. Raise if it is too large."""
    if form == "auto":
        form = "observation" if period_count <= max(64, 2 * term_count) else "state"
    if form == "observation":
        workspace_floats = 8 * period_count**2
    elif form == "state":
        block_count = math.ceil(period_count / choose_block_length(period_count, term_count))
        workspace_floats = 4 * block_count * term_count**2
    else:
        raise InputError(f'form must be "auto", "state" or "observation", not {form!r}.')
    if period_count * term_count > MAX_DESIGN_CELLS or workspace_floats > MAX_WORKSPACE_FLOATS:
        raise InputError(
            f"{period_count:,} periods by {term_count:,} predictors exceeds the smoother's limit "
            f"of {MAX_DESIGN_CELLS:,} cells and {8 * MAX_WORKSPACE_FLOATS // 10**9} GB of "
            "workspace. Use fewer predictors or a lower frequency."
        )
    return form


def factorize_covariance(system: RegressionSystem, form: Form = "auto") -> Factorization:
    """Return the factorisation of S in the given `form`."""
    period_count, term_count = system.X.shape
    if choose_form(period_count, term_count, form) == "state":
        return KalmanFactorization(system)
    return DenseFactorization(system)


def compute_prior_residuals(system: RegressionSystem) -> Series:
    """Return y - E y."""
    if system.initial_mean is None:
        return system.y
    zeros = get_namespace(system.X).zeros_like(system.X)
    prior_mean = solve_recurrence(system.transition, zeros, system.initial_mean)
    return system.y - (system.masked_X * prior_mean).sum(axis=1)


def compute_gaussian_log_likelihood(
    system: RegressionSystem, log_determinant: Scalar, sum_of_squares: Scalar
) -> Scalar:
    """Return the log density of the observed y, given log det S and the whitened sum of squares."""
    observation_count = system.observed.sum(dtype=system.y.dtype)
    return -(observation_count * math.log(2 * math.pi) + log_determinant + sum_of_squares) / 2


def compute_moments(factorization: Factorization) -> Moments:
    """Return every smoothed moment. Under `jit`, the unused ones are not computed.

    The variances are differences, so they lose precision if the initial variance is much larger
    than the posterior variance. The `diffuse` module handles that case.
    """
    system = factorization.system
    whitened = factorization.whiten(compute_prior_residuals(system)[:, None])
    weights = factorization.solve_whitened(whitened)[:, 0]
    _, mean = compute_mean_path(system, weights, system.initial_mean_or_zero)
    information = factorization.compute_smoothing_information()
    variance, lag_covariance = compute_variance_path(system, information)
    noise_variance = system.masked_variance
    signal_variance = noise_variance - noise_variance**2 * information.noise
    signal_variance = get_namespace(signal_variance).maximum(signal_variance, 0)
    log_likelihood = compute_gaussian_log_likelihood(
        system, factorization.compute_log_determinant(), (whitened**2).sum()
    )
    return Moments(mean, variance, lag_covariance, signal_variance, log_likelihood)


def sample_innovations(
    factorization: Factorization, normals: Float[Array, "row draw column"]
) -> tuple[Float[Array, "draw term"], Float[Array, "time draw term"]]:
    """Return posterior draws of b_0 and of each innovation, from standard `normals`.

    This is the simulation smoother of Durbin and Koopman (2002): a draw from the prior, plus the
    smoothed mean for the difference between y and its simulated value. The first row of `normals`
    is for b_0, and its first column for the noise.
    """
    system = factorization.system
    xp = get_namespace(normals)
    initial_deviations = normals[0, :, 1:] * xp.sqrt(system.initial_variance)[None]
    initial_states = system.initial_mean_or_zero[None] + initial_deviations
    innovations = normals[1:, :, 1:] * xp.sqrt(system.state_variance)[:, None]
    noise = normals[1:, :, 0] * xp.sqrt(system.masked_variance)[:, None]
    paths = solve_recurrence(
        broadcast_over_draws(system.transition, noise), innovations, initial_states
    )
    simulated = xp.einsum("tdj,tj->td", paths, system.X) + noise
    residuals = xp.where(system.observed[:, None], system.y[:, None] - simulated, 0)
    weights = factorization.solve_whitened(factorization.whiten(residuals))
    initial_updates, innovation_updates = compute_innovation_means(system, weights)
    return initial_states + initial_updates, innovations + innovation_updates


def get_normals_shape(system: RegressionSystem, draw_count: int) -> tuple[int, int, int]:
    """Return the shape of the standard normals from which `draw_count` paths are drawn."""
    period_count, term_count = system.X.shape
    return period_count + 1, draw_count, term_count + 1


def sample_coefficient_paths(
    factorization: Factorization, normals: Float[Array, "row draw column"]
) -> Float[Array, "draw time term"]:
    """Return joint posterior draws of the coefficient paths, from standard `normals`."""
    transition = factorization.system.transition
    initial_states, innovations = sample_innovations(factorization, normals)
    transitions = broadcast_over_draws(transition, innovations[..., 0])
    return solve_recurrence(transitions, innovations, initial_states).swapaxes(0, 1)
