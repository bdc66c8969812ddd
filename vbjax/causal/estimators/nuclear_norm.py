"""The steps of accelerated proximal gradient descent under a nuclear-norm penalty."""

from typing import NamedTuple

import numpy as np

from vbjax.backend import linalg
from vbjax.backend.namespace import get_namespace
from vbjax.typing import Panel, Scalar


class MomentumState(NamedTuple):
    """The fitted values, their extrapolation by momentum, and the steps since its restart."""

    fitted: Panel
    extrapolated: Panel
    momentum_steps: Scalar

    @classmethod
    def from_fit(cls, fitted: Panel) -> "MomentumState":
        """Return the state at `fitted`, with no momentum."""
        return cls(fitted, fitted, get_namespace(fitted).zeros_like(fitted[0, 0]))

    def advance(self, fitted: Panel, step: Panel) -> "MomentumState":
        """Return the state at `fitted`. The momentum restarts if it opposes the gradient `step`."""
        momentum = fitted - self.fitted
        is_ascent = (step * momentum).sum() < 0
        steps = get_namespace(self, fitted).where(is_ascent, 0, self.momentum_steps + 1)
        return MomentumState(fitted, fitted + steps / (steps + 3) * momentum, steps)


def shrink_singular_values(matrix: Panel, threshold: Scalar) -> Panel:
    """Return `matrix` with `threshold` subtracted from each singular value, down to zero."""
    left_vectors, singular_values = linalg.compute_left_singular_pairs(matrix)
    shrinkage = 1 - threshold / get_namespace(matrix, threshold).maximum(singular_values, threshold)
    return left_vectors * shrinkage[None] @ (left_vectors.T @ matrix)


def compute_step_unit(threshold: Scalar, tolerance: float) -> Scalar:
    """Return `threshold`, or more if `tolerance` times that is below rounding error."""
    min_unit = 1000 * float(np.finfo(threshold.dtype).eps) / tolerance
    return get_namespace(threshold).maximum(threshold, min_unit)
