"""Random draws for code that runs in NumPy or traced, with the same values in both.

An eager `jax.random` call compiles a program for each shape. These functions share a few.
"""

import math

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from vbjax.backend.buckets import round_up_size
from vbjax.backend.namespace import get_namespace, is_under_transformation
from vbjax.backend.programs import compile_with_cache
from vbjax.typing import Array

MIN_DRAW_BUCKET = 2**15
GOLDEN_RATIO_INCREMENT = np.uint32(0x9E3779B9)


@compile_with_cache()
def _fold_in(key: PRNGKeyArray, index: Array) -> PRNGKeyArray:
    return jax.random.fold_in(key, index)


def derive_key(key: PRNGKeyArray, index: Array | int) -> PRNGKeyArray:
    """Return the key of the independent stream number `index`."""
    return _fold_in(key, np.uint32(index) if isinstance(index, int) else index.astype(np.uint32))


@compile_with_cache("size", "dtype")
def _draw_normal_vector(key: PRNGKeyArray, size: int, dtype: str) -> Array:
    return jax.random.normal(key, (size,), dtype)


def draw_normals(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return standard normal draws. A longer first axis extends them, and changes none."""
    size = math.prod(shape)
    if is_under_transformation():
        return _draw_normal_vector(key, size, np.dtype(dtype).name).reshape(shape)
    draws = _draw_normal_vector(key, round_up_size(size, MIN_DRAW_BUCKET), np.dtype(dtype).name)
    return np.asarray(draws)[:size].reshape(shape)  # type: ignore[return-value]


def hash_uint32(bits: Array) -> Array:
    """Return an elementwise hash of the unsigned 32-bit integers `bits`."""
    for _ in range(2):
        bits = bits ^ (bits >> 16)
        bits *= np.uint32(0x45D9F3B)
        bits += GOLDEN_RATIO_INCREMENT
    return bits ^ (bits >> 16)


def draw_hashed_uniforms(key: PRNGKeyArray | None, shape: tuple[int, ...]) -> Array:
    """Return float32 uniforms for starting values, from a hash that needs no compilation."""
    words = np.zeros(2, np.uint32) if key is None else jax.random.key_data(key)
    xp = get_namespace(words)
    words = xp.asarray(words)
    seed = hash_uint32(words[:1]) - hash_uint32(xp.zeros(1, np.uint32)) + words[1:]
    bits = hash_uint32(hash_uint32(xp.arange(math.prod(shape), dtype=np.uint32)) + seed)
    uniforms: Array = ((bits >> 9).astype(np.float32) + 0.5) / 2**23
    return uniforms.reshape(shape)
