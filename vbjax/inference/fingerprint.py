"""Checksums that detect whether two fits had the same inputs, also under `jit` and `vmap`."""

import zlib
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import UInt32

from vbjax.backend.namespace import get_namespace, is_eager, is_traced
from vbjax.backend.random import GOLDEN_RATIO_INCREMENT, hash_uint32
from vbjax.inference.model import AbstractModel
from vbjax.inference.user_data import UserData
from vbjax.typing import Array

Checksum = UInt32[Array, ""] | np.uint32
BLOCK_SIZE = 2**15  # words that NumPy hashes at once, so that its temporaries stay in the cache


class Fingerprint(NamedTuple):
    """Checksums of the data's shapes, and of the values of the data and the hyperparameters."""

    shapes: Checksum
    values: Checksum


def get_data_shapes(data: Any) -> list[tuple[int, ...]]:
    """Return the shapes that `init=` must match. A user-defined model accepts any shape."""
    if isinstance(data, UserData):
        return []
    if isinstance(data, eqx.Module) and hasattr(data, "shape"):  # sparse: leaf shapes vary
        return [data.shape]
    return [leaf.shape for leaf in jax.tree.leaves(data) if leaf.dtype != bool]


def compute_fingerprint(model: AbstractModel, data: Any, *, hash_values: bool) -> Fingerprint:
    """Return the checksums of a fit's inputs. `values` is 0 unless `hash_values`."""
    shape_checksum = np.uint32(zlib.crc32(repr(get_data_shapes(data)).encode()))
    if not hash_values:
        return Fingerprint(shape_checksum, np.uint32(0))
    leaves = jax.tree.leaves((model, data))
    if is_traced(leaves):
        return Fingerprint(shape_checksum, _compiled_checksum(jax.lax.stop_gradient(leaves)))
    return Fingerprint(shape_checksum, _compute_checksum(leaves))


def _compute_checksum(leaves: list[Array]) -> UInt32[Array, ""]:
    """Return a hash of the bit patterns of `leaves` that depends on their order."""

    def to_words(vector: Array) -> Array:
        return vector.astype(np.uint32) if vector.dtype.itemsize < 4 else vector.view(np.uint32)

    xp = get_namespace(leaves)
    vectors = [xp.asarray(leaf).ravel() for leaf in leaves]
    words = xp.concatenate([to_words(vector) for vector in vectors])

    def hash_block(start: int, block: Array) -> Array:
        indices = xp.arange(start, start + len(block), dtype=np.uint32)
        return hash_uint32(block + indices * GOLDEN_RATIO_INCREMENT).sum(dtype=np.uint32)

    if not is_eager(xp):
        return hash_block(0, words)
    starts = range(0, len(words), BLOCK_SIZE)
    sums = [hash_block(start, words[start : start + BLOCK_SIZE]) for start in starts]
    return xp.asarray(sums, np.uint32).sum(dtype=np.uint32)


_compiled_checksum = jax.jit(_compute_checksum)
