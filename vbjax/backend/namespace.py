"""Dispatch between NumPy, for concrete arrays, and JAX, for traced arrays.

Concrete values stay in NumPy until they enter a compiled function: each eager `jax.numpy` call
compiles a separate program, and outside `enable_x64` it rounds to float32.
"""

__lazy_modules__ = ["jax.scipy", "scipy"]

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer, eval_context
from jax.extend.core import get_opaque_trace_state
from jax.scipy import special as jax_special
from scipy import special as scipy_special

with eval_context():
    _EAGER_TRACE_STATE = get_opaque_trace_state()


def is_traced(tree: object) -> bool:
    """Return whether any leaf of `tree` is a tracer of `jit`, `vmap` or `grad`."""
    if not is_under_transformation():  # much faster than flattening the tree
        return False
    leaf_types = set(map(type, jax.tree.leaves(tree)))
    return any(issubclass(leaf_type, Tracer) for leaf_type in leaf_types)


def is_under_transformation() -> bool:
    """Return whether the caller runs under `jit`, `vmap` or `grad`, so a closure may be traced."""
    return get_opaque_trace_state() != _EAGER_TRACE_STATE


def get_namespace(*trees: object) -> ModuleType:
    """Return `jax.numpy` if any leaf of `trees` is traced, and otherwise `numpy`."""
    return jnp if is_traced(trees) else np


def stop_gradient[Tree](tree: Tree) -> Tree:
    """Return `lax.stop_gradient(tree)` if `tree` is traced, and otherwise `tree` itself."""
    return jax.lax.stop_gradient(tree) if is_traced(tree) else tree


def get_special_namespace(*trees: object) -> ModuleType:
    """Return `jax.scipy.special` if any leaf of `trees` is traced, else `scipy.special`."""
    return jax_special if is_traced(trees) else scipy_special


def is_eager(xp: ModuleType) -> bool:
    """Return whether arrays of `xp` are concrete, so shapes and branches may depend on them."""
    return xp is np
