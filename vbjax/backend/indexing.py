"""Indexing of NumPy arrays, traced arrays and pytrees of them."""

import itertools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from vbjax.backend.namespace import get_namespace, is_traced


def set_at(array: Any, index: Any, value: Any) -> Any:
    """Return `array` with `value` at `index`. A NumPy array is modified in place."""
    if not isinstance(array, np.ndarray):
        return array.at[index].set(value)
    array[index] = value
    return array


def add_at(array: Any, index: Any, values: Any) -> Any:
    """Return a copy of `array` with `values` added at `index`, which may repeat entries."""
    if is_traced((array, index, values)):
        return jax.numpy.asarray(array).at[index].add(values)
    total = np.array(array)
    np.add.at(total, index, values)
    return total


def find_largest(values: Any, count: int) -> Any:
    """Return the indices of the `count` largest entries of a vector, largest and earliest first."""
    if is_traced(values):
        return jax.lax.top_k(values, count)[1].astype(int)
    return np.argsort(-values, stable=True)[:count]


def tree_take[Tree](tree: Tree, index: Any) -> Tree:
    """Index the first axis of every leaf of `tree`."""
    return jax.tree.map(lambda leaf: get_namespace(leaf, index).asarray(leaf)[index], tree)


def make_slices(start: int, sizes: Iterable[int]) -> list[slice]:
    """Return consecutive slices of these `sizes`, beginning at `start`."""
    boundaries = itertools.accumulate(sizes, initial=start)
    return [slice(*bounds) for bounds in itertools.pairwise(boundaries)]


def find_indices(mask: Any) -> Any:
    """Return indices that include every true entry of the vector `mask`.

    A traced mask has no static count, so the result is then every index. The caller must give the
    other entries no weight.
    """
    return np.arange(len(mask)) if is_traced(mask) else np.flatnonzero(mask)


def find_span(mask: Any) -> slice:
    """Return a slice that includes every true entry of `mask`, and so selects without a copy.

    A traced mask gives the whole axis. The caller must give the false entries no weight.
    """
    indices = find_indices(mask)
    return slice(int(indices[0]), int(indices[-1]) + 1)
