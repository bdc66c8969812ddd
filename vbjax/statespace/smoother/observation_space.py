"""The observation-space form, which factorises the T x T covariance S of y: O(T^2 p + T^3).

The pullback of the construction of S, applied to S^-1, gives the derivatives of log det S.
"""

from typing import final

import equinox as eqx
from jaxtyping import Float

from vbjax.backend import linalg
from vbjax.backend.control_flow import materialize_arrays
from vbjax.backend.namespace import get_namespace
from vbjax.statespace.smoother.block_covariance import (
    BlockPrior,
    PriorPullback,
    build_block_prior,
    build_cross_prior,
)
from vbjax.statespace.smoother.system import RegressionSystem, SmoothingInformation
from vbjax.typing import Array, KernelMatrix, Paths, Scalar, Series

Columns = Float[Array, "time column"]


@final
class DenseFactorization(eqx.Module):
    """The factorisation S = L L', stored as the `whitener` L^-1."""

    system: RegressionSystem
    whitener: KernelMatrix
    pullback: PriorPullback

    def __init__(self, system: RegressionSystem) -> None:
        self.system = system
        prior, self.pullback = build_block_prior(
            system.masked_X[None],
            system.transition[None],
            system.state_variance[None],
            system.initial_variance[None],
            system.has_positive_transition,
        )
        noise_covariance = get_namespace(system).diag(system.masked_variance)
        self.whitener = linalg.compute_whitener(prior.covariance[0] + noise_covariance)

    def compute_log_determinant(self) -> Scalar:
        """Return log det S."""
        return -2 * get_namespace(self.whitener).log(self.whitener.diagonal()).sum()

    def whiten(self, columns: Columns) -> Columns:
        """Return L^-1 `columns`."""
        return self.whitener @ columns

    def solve_whitened(self, whitened: Columns) -> Columns:
        """Return L'^-1 `whitened`, which is S^-1 columns if `whitened` is L^-1 columns."""
        return (whitened.T @ self.whitener).T

    def compute_smoothing_information(self) -> SmoothingInformation:
        """Return the derivatives of log det S."""
        # On a CPU, XLA's product is several times slower if it also transposes its left factor.
        precision = materialize_arrays(self.whitener.T) @ self.whitener
        zeros = get_namespace(precision).zeros_like(self.system.X[None])
        gradient = BlockPrior(precision[None], zeros, zeros, zeros[:, 0], zeros[:, 0])
        (F_gradient,), (W_gradient,) = self.pullback(gradient)
        return SmoothingInformation(W_gradient, F_gradient / 2, precision.diagonal())

    def compute_combination_variance(self, loadings: Paths) -> Series:
        """Return Var(z_t'b_t | y), where z_t is row t of `loadings`."""
        system = self.system
        cross_prior, prior_variance = build_cross_prior(
            loadings[None],
            system.masked_X[None],
            system.transition[None],
            system.state_variance[None],
            system.initial_variance[None],
            system.has_positive_transition,
        )
        return prior_variance[0] - (self.whiten(cross_prior.covariance[0].T) ** 2).sum(axis=0)
