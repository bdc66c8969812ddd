"""Reductions that accept NumPy and traced arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vbjax.backend.namespace import get_namespace, is_eager, is_traced


def stable_max(values: Any) -> Any:
    """Return the maximum of a vector, with a derivative that is robust to rounding.

    The derivative of `max` looks for the entry that equals the maximum, and is NaN if the compiler
    has computed that entry twice with different rounding.
    """
    return values[values.argmax()]


def softmax(logits: Any) -> Any:
    """Return probabilities proportional to the exponentials of the vector `logits`."""
    weights = get_namespace(logits).exp(logits - stable_max(logits))
    return weights / weights.sum()


def logsumexp(values: Any) -> Any:
    """Return the logarithm of the sum of the exponentials of `values` along the first axis."""
    xp = get_namespace(values)
    maximum = values.max(axis=0)
    if not is_eager(xp):
        maximum = jax.lax.stop_gradient(maximum)
    return maximum + xp.log(xp.exp(values - maximum[None]).sum(axis=0))


def normalize_log_weights(log_weights: Any) -> Any:
    """Return weights proportional to the exponentials, which sum to 1 along the first axis."""
    return get_namespace(log_weights).exp(log_weights - logsumexp(log_weights)[None])


def compute_segment_max(values: Any, segments: Any) -> Any:
    """Return for each entry of the last axis the maximum of `values` in its segment."""
    if is_traced((values, segments)):
        return jnp.full_like(values, -jnp.inf).at[..., segments].max(values)[..., segments]
    maxima = np.full_like(values, -np.inf)
    np.maximum.at(maxima, (..., segments), values)
    return maxima[..., segments]


def bincount(indices: Any, length: int, weights: Any = None) -> Any:
    """Return the count, or the sum of `weights`, of each index below `length`.

    A negative index counts as 0, and an index of `length` or more is ignored.
    """
    if is_traced((indices, weights)):
        return jnp.bincount(indices, weights, length=length)
    return np.bincount(indices.clip(0), weights, length)[:length]
