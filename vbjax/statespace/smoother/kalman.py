"""The state-space form: a Kalman filter and Durbin and Koopman's backward pass, in O(T p^2).

Both passes process a block of periods in each step, so their updates are matrix products, and they
store a p x p matrix for each block rather than for each period.
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple, final

import equinox as eqx
from jaxtyping import Float

from vbjax.backend import linalg
from vbjax.backend.control_flow import scan
from vbjax.backend.namespace import get_namespace
from vbjax.statespace.smoother.block_covariance import (
    BlockMatrices,
    BlockPaths,
    BlockPrior,
    PriorPullback,
    build_block_prior,
    build_cross_prior,
)
from vbjax.statespace.smoother.system import RegressionSystem, SmoothingInformation
from vbjax.typing import Array, Paths, Scalar, Series, TermVector

StateMatrix = Float[Array, "term term"]
Columns = Float[Array, "time column"]

# From 32 rows up, OpenBLAS would start its threads for each block.
MAX_SINGLE_THREAD_LENGTH = 31


def choose_block_length(period_count: int, term_count: int) -> int:
    """Return a block length that makes matrix products efficient and keeps memory O(T p)."""
    max_length = max(MAX_SINGLE_THREAD_LENGTH, term_count // 8)
    block_count = math.ceil(period_count / max_length)
    return math.ceil(period_count / block_count)


def _split_into_blocks(system: RegressionSystem, values: Array, fill_value: float = 0) -> Array:
    """Reshape the time axis to (block, length), and pad the last block with `fill_value`."""
    length = choose_block_length(*system.X.shape)
    xp = get_namespace(system.X, values)
    padding = xp.full((-len(values) % length, *values.shape[1:]), fill_value, values.dtype)
    return xp.concatenate([values, padding]).reshape(-1, length, *values.shape[1:])


def _merge_blocks(system: RegressionSystem, values: Array) -> Array:
    return values.reshape(-1, *values.shape[2:])[: len(system.y)]


class FilterOutput(NamedTuple):
    """The output of the Kalman filter for each block.

    Attributes
    ----------
    covariance
        The covariance of the state that precedes the block, given earlier blocks.
    whitener
        The inverse Cholesky factor of the covariance of the block's forecast errors.
    gain
        The covariance of the whitened forecast errors with the block's last state.
    """

    covariance: Float[Array, "block term term"]
    whitener: BlockMatrices
    gain: BlockPaths


_BlockInputs = tuple[Array, BlockPrior, FilterOutput]


def _filter_block(
    covariance: StateMatrix, inputs: tuple[BlockPrior, Array]
) -> tuple[StateMatrix, FilterOutput]:
    """Update the state `covariance` over one block, given its prior and its noise variances."""
    prior, noise_variance = inputs
    xp = get_namespace(covariance)
    F = prior.transition
    signal_state_covariance = prior.loadings @ covariance
    error_covariance = (
        signal_state_covariance @ prior.loadings.T + prior.covariance + xp.diag(noise_variance)
    )
    whitener = linalg.compute_whitener(error_covariance)
    gain = whitener @ (signal_state_covariance * F[None] + prior.end_covariance)
    predicted_covariance = F[:, None] * F[None] * covariance + xp.diag(prior.variance)
    return predicted_covariance - gain.T @ gain, FilterOutput(covariance, whitener, gain)


@final
class KalmanFactorization(eqx.Module):
    """The factorisation S = L L', stored as the output of a block Kalman filter."""

    system: RegressionSystem
    prior: BlockPrior
    filtered: FilterOutput
    final_covariance: StateMatrix
    pullback: PriorPullback

    def __init__(self, system: RegressionSystem) -> None:
        xp = get_namespace(system)
        self.system = system
        self.prior, self.pullback = build_block_prior(
            _split_into_blocks(system, system.masked_X),
            _split_into_blocks(system, system.transition, 1),
            _split_into_blocks(system, system.state_variance),
            0.0,
            system.has_positive_transition,
        )
        noise_variance = _split_into_blocks(system, system.masked_variance, 1)
        self.final_covariance, self.filtered = scan(
            xp, _filter_block, xp.diag(system.initial_variance), (self.prior, noise_variance)
        )

    @property
    def _namespace(self) -> ModuleType:
        return get_namespace(self.final_covariance)

    def compute_log_determinant(self) -> Scalar:
        """Return log det S."""
        return -2 * self._namespace.log(self.filtered.whitener.diagonal(axis1=1, axis2=2)).sum()

    def whiten(self, columns: Columns) -> Columns:
        """Return L^-1 `columns`: their standardised forecast errors."""
        _, errors = self._filter_means(columns, self._namespace.zeros_like(self.system.X[0]))
        return errors

    def compute_final_mean(self) -> TermVector:
        """Return E(b_T | y)."""
        means, _ = self._filter_means(self.system.y[:, None], self.system.initial_mean_or_zero)
        return means[:, 0]

    def solve_whitened(self, whitened: Columns) -> Columns:
        """Return L'^-1 `whitened`, which is S^-1 columns if `whitened` is L^-1 columns."""

        def step(score: Array, inputs: _BlockInputs) -> tuple[Array, Array]:
            errors, prior, filtered = inputs
            weights = filtered.whitener.T @ (errors - filtered.gain @ score)
            return prior.transition[:, None] * score + prior.loadings.T @ weights, weights

        zeros = self._namespace.zeros_like(self.system.X[0])
        _, weights = self._scan_blocks(step, whitened, zeros, reverse=True)
        return weights

    def _filter_means(self, columns: Columns, initial_mean: TermVector) -> tuple[Array, Columns]:
        """Return the final state means and the whitened forecast errors of `columns`."""

        def step(mean: Array, inputs: _BlockInputs) -> tuple[Array, Array]:
            observations, prior, filtered = inputs
            errors = filtered.whitener @ (observations - prior.loadings @ mean)
            return prior.transition[:, None] * mean + filtered.gain.T @ errors, errors

        return self._scan_blocks(step, columns, initial_mean, reverse=False)

    def _scan_blocks(
        self,
        step: Callable[[Array, _BlockInputs], tuple[Array, Array]],
        columns: Columns,
        initial: TermVector,
        *,
        reverse: bool,
    ) -> tuple[Array, Columns]:
        xp = self._namespace
        inputs = (_split_into_blocks(self.system, columns), self.prior, self.filtered)
        carry = xp.broadcast_to(initial[:, None], (len(initial), columns.shape[1]))
        carry, outputs = scan(xp, step, carry, inputs, reverse=reverse)
        return carry, _merge_blocks(self.system, outputs)

    def _compute_end_information(self) -> Float[Array, "block term term"]:
        """Return N for each block: the gradient of log det S in its last state's covariance."""

        def step(N: StateMatrix, inputs: tuple[Array, ...]) -> tuple[StateMatrix, StateMatrix]:
            loadings, gain, F = inputs
            weighted_gain = gain @ N
            half_update = loadings.T @ (
                (loadings + weighted_gain @ gain.T @ loadings) / 2 - weighted_gain * F[None]
            )
            return F[:, None] * F[None] * N + half_update + half_update.T, N

        whitened_loadings = self.filtered.whitener @ self.prior.loadings
        inputs = (whitened_loadings, self.filtered.gain, self.prior.transition)
        xp = self._namespace
        _, information = scan(xp, step, xp.zeros_like(self.final_covariance), inputs, reverse=True)
        return information

    def compute_smoothing_information(self) -> SmoothingInformation:
        """Return the derivatives of log det S."""
        P, whitener, gain = self.filtered
        N = self._compute_end_information()
        F = self.prior.transition[:, None]
        loadings = self.prior.loadings
        kalman_gain = whitener.mT @ gain
        weighted_gain = kalman_gain @ N
        precision = whitener.mT @ whitener + weighted_gain @ kalman_gain.mT
        gain_term = (weighted_gain * (loadings @ P)).sum(axis=1)
        prior_gradient = BlockPrior(
            covariance=precision,
            loadings=2 * (precision @ loadings - weighted_gain * F) @ P,
            end_covariance=-2 * weighted_gain,
            transition=2 * ((N * F * P).sum(axis=2) - gain_term),
            variance=N.diagonal(axis1=1, axis2=2),
        )
        F_gradient, W_gradient = self.pullback(prior_gradient)
        by_block = (W_gradient, F_gradient / 2, precision.diagonal(axis1=1, axis2=2))
        return SmoothingInformation(*(_merge_blocks(self.system, values) for values in by_block))

    def compute_combination_variance(self, loadings: Paths) -> Series:
        """Return Var(z_t'b_t | y), where z_t is row t of `loadings`."""
        system = self.system
        P, whitener, gain = self.filtered
        cross_prior, conditional_variance = build_cross_prior(
            _split_into_blocks(system, loadings),
            _split_into_blocks(system, system.masked_X),
            _split_into_blocks(system, system.transition, 1),
            _split_into_blocks(system, system.state_variance),
            0.0,
            system.has_positive_transition,
        )
        # The covariances of z_t'b_t with the state that precedes the block, with the block's
        # whitened forecast errors, and with its last state given those errors.
        start_covariance = cross_prior.loadings @ P
        error_covariance = (
            start_covariance @ self.prior.loadings.mT + cross_prior.covariance
        ) @ whitener.mT
        end_covariance = (
            start_covariance * cross_prior.transition[:, None]
            + cross_prior.end_covariance
            - error_covariance @ gain
        )
        variance = (
            conditional_variance
            + (start_covariance * cross_prior.loadings).sum(axis=2)
            - (error_covariance**2).sum(axis=2)
            - (end_covariance @ self._compute_end_information() * end_covariance).sum(axis=2)
        )
        return _merge_blocks(system, variance)
