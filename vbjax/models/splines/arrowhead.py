"""Gaussians with a block-arrowhead precision matrix: a dense head and a diagonal tail.

The groups of one random intercept share no row, so their block of the precision is diagonal.
Eliminating that block first makes the cost linear in the number of groups.
"""

from typing import NamedTuple

import jax
from jaxtyping import Float, PRNGKeyArray

from vbjax.backend.linalg import compute_whitener
from vbjax.backend.namespace import get_namespace
from vbjax.typing import Array, Scalar

Vector = Float[Array, " entry"]


class ArrowheadMatrix(NamedTuple):
    """The symmetric matrix [[head, border'], [border, diag(tail)]]."""

    head: Float[Array, "head head"]
    border: Float[Array, "tail head"]
    tail: Float[Array, " tail"]


class LowRankCovariance(NamedTuple):
    """The covariance matrix root root' + diag(diagonal), where `diagonal` is zero in the head."""

    root: Float[Array, "entry factor"]
    diagonal: Vector

    @property
    def variance(self) -> Vector:
        """The marginal variance of each entry."""
        return (self.root**2).sum(axis=1) + self.diagonal

    def multiply_vector(self, vector: Vector) -> Vector:
        """Return the product of the covariance matrix and `vector`."""
        return self.root @ (vector @ self.root) + self.diagonal * vector

    def sample(self, key: PRNGKeyArray, draw_count: int) -> Float[Array, "draw entry"]:
        """Return draws from the zero-mean Gaussian with this covariance."""
        size, rank = self.root.shape
        noise = jax.random.normal(key, (draw_count, rank + size), self.root.dtype)
        return noise[:, :rank] @ self.root.T + noise[:, rank:] * self.diagonal[None] ** 0.5


def invert_arrowhead(matrix: ArrowheadMatrix, diagonal: Vector) -> tuple[LowRankCovariance, Scalar]:
    """Return the inverse of `matrix + diag(diagonal)` and the log determinant of that inverse."""
    xp = get_namespace(matrix.head, diagonal)
    head_size = len(matrix.head)
    head = matrix.head + xp.diag(diagonal[:head_size])
    tail = matrix.tail + diagonal[head_size:]
    multipliers = matrix.border / tail[:, None]
    schur_complement = head - matrix.border.T @ multipliers
    head_root = compute_whitener(schur_complement).T
    root = xp.concatenate([head_root, -multipliers @ head_root])
    log_determinant = 2 * xp.log(xp.diag(head_root)).sum() - xp.log(tail).sum()
    tail_variance = xp.concatenate([xp.zeros(head_size, tail.dtype), 1 / tail])
    return LowRankCovariance(root, tail_variance), log_determinant
