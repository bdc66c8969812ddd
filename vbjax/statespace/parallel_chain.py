"""Associative scans over a Gaussian chain with a state of two entries, in O(log T) steps.

An accelerator launches kernels for every step of a sequential scan. The composition rule is that
of Sarkka and Garcia-Fernandez (2021), Temporal parallelization of Bayesian smoothers.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from vbjax.typing import Array

Matrices = Float[Array, "*batch 2 2"]
Columns = Float[Array, "*batch 2 1"]


class Transition(NamedTuple):
    """The state after some periods is N(`slope` s + `mean`, `covariance`), given s before them."""

    slope: Matrices
    mean: Columns
    covariance: Matrices


class Factor(NamedTuple):
    """The likelihood exp(`shift`'s - s' `precision` s / 2) of a state s."""

    precision: Matrices
    shift: Columns


def stack_matrix(*rows: tuple[Array, ...]) -> Array:
    """Return the matrices with these entries, in two new last axes."""
    return jnp.stack([jnp.stack(row, axis=-1) for row in rows], axis=-2)


def _multiply_matrices(left: Array, right: Array) -> Array:
    """Multiply matrices elementwise, which XLA fuses, unlike a batch of tiny matrix products."""
    return left[..., :1] * right[..., :1, :] + left[..., 1:] * right[..., 1:, :]


def _invert_identity_plus(matrices: Matrices) -> Matrices:
    a, b = 1 + matrices[..., 0, 0], matrices[..., 0, 1]
    c, d = matrices[..., 1, 0], 1 + matrices[..., 1, 1]
    return stack_matrix((d, -b), (-c, a)) / (a * d - b * c)[..., None, None]


def _compose_transitions(first: Transition, second: Transition) -> Transition:
    spread = _multiply_matrices(_multiply_matrices(second.slope, first.covariance), second.slope.mT)
    return Transition(
        slope=_multiply_matrices(second.slope, first.slope),
        mean=_multiply_matrices(second.slope, first.mean) + second.mean,
        covariance=spread + second.covariance,
    )


def accumulate_transitions(transitions: Transition) -> Transition:
    """Return for each period the transition from before the first period to its end."""
    accumulated: Transition = lax.associative_scan(_compose_transitions, transitions)
    return accumulated


def _prepend_segment(
    second: tuple[Factor, Transition], first: tuple[Factor, Transition]
) -> tuple[Factor, Transition]:
    """Join two segments, each a factor on its first state and a transition to the next segment."""
    (factor, transition), (next_factor, next_transition) = first, second
    ratio = _invert_identity_plus(_multiply_matrices(transition.covariance, next_factor.precision))
    score = next_factor.shift - _multiply_matrices(next_factor.precision, transition.mean)
    covariance = _multiply_matrices(ratio, transition.covariance)
    conditioned = Transition(
        _multiply_matrices(ratio, transition.slope),
        transition.mean + _multiply_matrices(covariance, score),
        covariance,
    )
    precision = _multiply_matrices(
        conditioned.slope.mT, _multiply_matrices(next_factor.precision, transition.slope)
    )
    joined = Factor(
        factor.precision + precision, factor.shift + _multiply_matrices(conditioned.slope.mT, score)
    )
    return joined, _compose_transitions(conditioned, next_transition)


def accumulate_factors(factors: Factor, next_transitions: Transition) -> Factor:
    """Return the likelihood of each period's state, from that period and all later ones."""
    accumulated: Factor
    accumulated, _ = lax.associative_scan(
        _prepend_segment, (factors, next_transitions), reverse=True
    )
    return accumulated
