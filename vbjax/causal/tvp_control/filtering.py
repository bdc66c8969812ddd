"""The Kalman filter of a unit's idiosyncratic part: noise, an AR(1), a level and a damped slope.

A batch is of hyperparameter draws, or of units. The level has a diffuse prior, which the first
observation resolves exactly.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from vbjax.backend.control_flow import scan
from vbjax.backend.namespace import get_namespace
from vbjax.causal.tvp_control.config import Draws
from vbjax.typing import Array, PeriodMask, Series

StateMatrices = Float[Array, "batch 3 3"]
# Each maps (previous state, the block's outcomes) to (last state, the block's innovations).
BlockFilters = Float[Array, "block batch size size"]

# Building a filter takes time in proportion to its block size, and applying it a step a block.
MAX_SINGLE_BLOCK_SIZE = 40
BLOCK_SIZE = 8

# The state is (AR(1) component, level, slope), and the signal is the sum of the first two.
DESIGN = np.array([1, 1, 0])
LEVEL = np.array([0, 1, 0])


class Dynamics(NamedTuple):
    """The system matrices from each row's predecessor to that row."""

    transition: Float[Array, "time batch 3 3"]
    state_covariance: Float[Array, "time batch 3 3"]
    noise_variance: Float[Array, "time batch"]
    initial_covariance: StateMatrices


class Gains(NamedTuple):
    """The part of the filter that does not depend on the outcomes.

    `variance` is the variance of each row given the earlier training rows, and `covariance` is the
    row's covariance with its state. `gain` is zero outside the training rows.
    """

    transition: Float[Array, "time batch 3 3"]
    gain: Float[Array, "time batch 3"]
    covariance: Float[Array, "time batch 3"]
    variance: Float[Array, "time batch"]


def build_dynamics(draws: Draws, elapsed: Series, extra_noise: Array | float = 0.0) -> Dynamics:
    """Return the dynamics for rows that are `elapsed` periods apart, which is zero for padding.

    The four innovation variances are normalised to sum to one. `extra_noise` is added to the
    noise variance after that.
    """
    xp = get_namespace(draws, elapsed)
    identity = np.eye(3, dtype=elapsed.dtype)
    variances = xp.stack([draws.ar_variance, draws.level_variance, draws.slope_variance], axis=1)
    total = variances.sum(axis=1) + draws.noise_variance
    variances = variances / total[:, None]
    is_level = LEVEL.astype(bool)
    coefficients = xp.stack([draws.ar_coefficient, draws.ar_coefficient, draws.slope_damping], 1)
    steps = elapsed[:, None, None]
    decay = xp.exp(steps * xp.log(coefficients)[None])
    stationary = variances / (1 - coefficients**2)
    diagonal = xp.where(is_level[None, None], 1, decay)
    added = xp.where(
        is_level[None, None], steps * variances[None], stationary[None] * (1 - decay**2)
    )
    slope_to_level = np.outer(identity[1], identity[2])
    return Dynamics(
        transition=diagonal[..., None] * identity[None, None]
        + steps[..., None] * slope_to_level[None, None],
        state_covariance=added[..., None] * identity[None, None],
        noise_variance=xp.broadcast_to(draws.noise_variance / total, added.shape[:2]) + extra_noise,
        initial_covariance=stationary[..., None] * identity[None],
    )


def split_training_rows(training: Array, like: Array) -> tuple[Array, Array]:
    """Return indicators of the first training row, and of the later ones, along the first axis."""
    is_first = training & (training.cumsum(axis=0) == 1)
    return is_first.astype(like.dtype), (training & ~is_first).astype(like.dtype)


def compute_gains(dynamics: Dynamics, training: PeriodMask) -> Gains:
    """Run the covariance recursion, with updates in the `training` rows."""
    xp = get_namespace(dynamics, training)
    transition, added, noise_variance, initial_covariance = dynamics
    is_first, is_later = split_training_rows(training, noise_variance)
    # After the first observation, the level's error is minus the AR(1) component and the noise.
    level = LEVEL.astype(is_first.dtype)
    residual_map = np.eye(3, dtype=level.dtype) - np.outer(level, DESIGN.astype(level.dtype))
    first_covariance = (residual_map[None] @ initial_covariance @ residual_map.T[None])[None]
    first_covariance = (
        first_covariance + noise_variance[..., None, None] * np.diag(level)[None, None]
    )
    is_reset = is_first[:, None, None, None] > 0
    covariance_transition = xp.where(is_reset, 0, transition)

    def step(covariance: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        transition, transposed, added, noise_variance = row
        covariance = transition @ covariance @ transposed + added
        cross = covariance[:, :1] + covariance[:, 1:2]
        variance = cross[:, :, :1] + cross[:, :, 1:2] + noise_variance
        return covariance - cross.mT * (cross / variance), cross

    # A row without an update has a noise variance that is infinite to within rounding.
    update_noise = xp.where(
        is_later[:, None] > 0, noise_variance, xp.finfo(level.dtype).max ** 0.45
    )
    rows = (
        covariance_transition,
        covariance_transition.mT.copy(),
        xp.where(is_reset, first_covariance, added),
        update_noise[..., None, None],
    )
    cross = scan(xp, step, initial_covariance, rows)[1][:, :, 0]
    variance = cross[..., 0] + cross[..., 1] + noise_variance
    gain = cross * (is_later[:, None] / variance)[..., None] + xp.outer(is_first, level)[:, None]
    return Gains(transition, gain, cross, variance)


def build_block_filters(gains: Gains) -> BlockFilters:
    """Return the filter of each block of rows as a matrix, so that applying it is one product."""
    xp = get_namespace(gains)
    dtype, (row_count, batch_size) = gains.gain.dtype, gains.variance.shape
    size = row_count if row_count <= MAX_SINGLE_BLOCK_SIZE else BLOCK_SIZE
    padding = ((0, -row_count % size), (0, 0), (0, 0), (0, 0))
    transition, gain = (
        xp.pad(values, padding).reshape(-1, size, *values.shape[1:]).swapaxes(0, 1)
        for values in (gains.transition, gains.gain[..., None])
    )
    inputs = np.eye(3 + size, dtype=dtype)[None, None]

    def step(state: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        transition, gain, outcome = row
        state = transition @ state
        innovation = outcome - state[:, :, 0] - state[:, :, 1]
        return state + gain * innovation[:, :, None], innovation

    initial_state = xp.broadcast_to(inputs[:, :, :3], (gain.shape[1], batch_size, 3, 3 + size))
    outcomes = inputs.transpose(2, 0, 1, 3)[3:]
    state, innovations = scan(xp, step, initial_state, (transition, gain, outcomes))
    return xp.concatenate([state, xp.moveaxis(innovations, 0, 2)], axis=2)


def compute_innovations(
    filters: BlockFilters, series: Float[Array, "#batch time column"], training: PeriodMask
) -> Float[Array, "batch time column"]:
    """Return each row of `series` minus its forecast from the earlier `training` rows."""
    xp = get_namespace(filters, series, training)
    block_count, batch_size, size = len(filters), filters.shape[1], filters.shape[2] - 3
    _, row_count, column_count = series.shape
    # The level starts at the first training row, which keeps the arithmetic well conditioned.
    series = series - xp.asarray(series)[:, training.argmax()][:, None]
    if block_count == 1:
        return filters[0, :, 3:, 3:] @ series

    def step(state: Array, block: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix, outcomes = block
        result = matrix[:, :, :3] @ state + matrix[:, :, 3:] @ outcomes
        return result[:, :3], result[:, 3:]

    padded = xp.pad(series, ((0, 0), (0, -row_count % size), (0, 0)))
    blocks = padded.reshape(len(series), block_count, size, column_count).swapaxes(0, 1)
    initial_state = xp.zeros((batch_size, 3, column_count), series.dtype)
    _, innovations = scan(xp, step, initial_state, (filters, blocks))
    return innovations.swapaxes(0, 1).reshape(batch_size, *padded.shape[1:])[:, :row_count]


def compute_half_covariance(
    gains: Gains, weights: Float[Array, "time column"]
) -> Float[Array, "time batch column"]:
    """Return L `weights`, where L + L' is the covariance of the forecast errors of these rows.

    The rows must be consecutive, and `weights` must be zero up to the last training row.
    """
    xp = get_namespace(gains, weights)
    design = DESIGN.astype(weights.dtype)

    def step(later: Array, row: tuple[Gains, Array]) -> tuple[Array, Array]:
        gains, weight = row
        product = (gains.covariance[:, None] @ later)[:, 0]
        product = product + gains.variance[:, None] * weight[None] / 2
        return gains.transition.mT @ (later + xp.outer(design, weight)[None]), product

    zeros = xp.zeros((gains.gain.shape[1], 3, weights.shape[1]), weights.dtype)
    return scan(xp, step, zeros, (gains, weights), reverse=True)[1]
