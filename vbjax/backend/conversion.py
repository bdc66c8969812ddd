"""Conversion of arguments to arrays, and of arrays between dtypes and between NumPy and JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from vbjax.backend.namespace import is_traced
from vbjax.errors import InputError, build_argument_error

_REAL_ARRAY = "a real number or an array of real numbers"


def as_array(value: object, name: str) -> Any:
    """Convert a number, list or dataframe to a NumPy array of floats or booleans.

    None and real JAX arrays are returned unchanged. `name` is for the error message.
    """
    if value is None:
        return None
    if isinstance(value, jax.Array) and getattr(value.dtype, "kind", "key") not in ("c", "key"):
        return value
    try:
        if isinstance(value, list | tuple) and is_traced(value):
            return jnp.asarray(value)
        if isinstance(value, np.ma.MaskedArray):
            return np.ma.filled(value.astype(float), np.nan)
        array = np.asarray(value)
        return array if array.dtype.kind in "bf" else array.astype(float, casting="same_kind")
    except (TypeError, ValueError) as error:
        expected = _REAL_ARRAY
        if hasattr(value, "columns"):
            expected += " (for tables with text or dates, use vb.estimate or vb.counterfactual)"
        raise build_argument_error(name, expected, value) from error


def as_numeric_array(value: object, name: str) -> Any:
    """Convert `value` as `as_array` does, with booleans as zeros and ones."""
    array = as_array(value, name)
    return array.astype(float) if array is not None and array.dtype == bool else array


def as_required_array(value: object, name: str) -> Any:
    """Convert `value` as `as_numeric_array` does, but raise if it is None."""
    if value is None:
        raise build_argument_error(name, _REAL_ARRAY, value)
    return as_numeric_array(value, name)


def as_mask(value: object, name: str) -> Any:
    """Convert booleans, or zeros and ones, to a boolean array. None is returned unchanged."""
    array = as_array(value, name)
    if array is None:
        return None
    if not is_traced(array) and not np.isin(array, (0, 1)).all():
        raise build_argument_error(name, "an array of booleans, or of zeros and ones", value)
    return array.astype(bool)


def resolve_dtype(dtype: DTypeLike | None) -> np.dtype:
    """Return the dtype to compute in: float64 for None. Raise if JAX would round it."""
    try:
        resolved = np.dtype(np.float64 if dtype is None else dtype)
    except (TypeError, ValueError, SyntaxError):
        raise build_argument_error("dtype", "float64 or float32", dtype) from None
    if resolved not in (np.float32, np.float64):
        raise InputError(f"dtype must be float64 or float32, not {resolved}.")
    if jax.dtypes.canonicalize_dtype(resolved) != resolved:
        raise InputError(
            'vbjax computes in float64. Call jax.config.update("jax_enable_x64", True) at the '
            "top of your program, or pass dtype=jnp.float32 to accept single precision."
        )
    return resolved


def cast_tree[Tree](tree: Tree, dtype: np.dtype) -> Tree:
    """Cast every non-boolean leaf to `dtype`, so that 1 and 1.0 share a compiled program."""

    def cast_leaf(leaf: Any) -> Any:
        array = leaf if is_traced(leaf) else np.asarray(leaf)
        return array if array.dtype == bool else array.astype(dtype)

    return jax.tree.map(cast_leaf, tree)


def cast_floats[Tree](tree: Tree, dtype: np.dtype) -> Tree:
    """Cast the floating-point leaves of a concrete `tree`, since NumPy promotes float32 freely."""

    def cast_leaf(leaf: Any) -> Any:
        is_float = isinstance(leaf, float | np.floating) or (
            isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"
        )
        return np.asarray(leaf, dtype) if is_float else leaf

    return jax.tree.map(cast_leaf, tree)


def to_numpy[Tree](tree: Tree) -> Tree:
    """Convert every leaf of `tree` to a NumPy array."""
    return jax.tree.map(np.asarray, tree)


def copy_to_host[Tree](tree: Tree) -> Tree:
    """Convert the concrete JAX arrays of `tree` to NumPy, except random keys."""

    def copy_leaf(leaf: Any) -> Any:
        is_numeric = isinstance(leaf, jax.Array) and isinstance(leaf.dtype, np.dtype)
        return np.asarray(leaf) if is_numeric and not isinstance(leaf, jax.core.Tracer) else leaf

    return jax.tree.map(copy_leaf, tree)


def concrete_to_numpy[Tree](tree: Tree) -> Tree:
    """Convert every leaf of `tree` to a NumPy array, unless any leaf is traced."""
    return tree if is_traced(tree) else to_numpy(tree)


def to_python_integers(value: Any) -> Any:
    """Return a concrete array of integers or booleans as Python values, and anything else as is."""
    is_array = isinstance(value, np.ndarray | np.generic | jax.Array) and not is_traced(value)
    is_integral = is_array and getattr(value.dtype, "kind", None) in ("b", "i", "u")
    return value.tolist() if is_integral else value
