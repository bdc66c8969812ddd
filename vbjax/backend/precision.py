"""Computation with a float64 fit while JAX's x64 mode is off, and without TF32 products."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from vbjax.backend.conversion import copy_to_host
from vbjax.backend.namespace import is_traced
from vbjax.errors import InputError


def _is_float64(tree: object) -> bool:
    """Return whether the first floating-point array of `tree` is float64."""
    for leaf in jax.tree.leaves(tree):
        is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
        if is_array and leaf.dtype in (np.float32, np.float64):
            return leaf.dtype == np.float64
    return False


def use_full_matmul_precision[**Parameters, Output](
    function: Callable[Parameters, Output],
) -> Callable[Parameters, Output]:
    """Decorate a function so that its float32 products are exact to float32 on an accelerator.

    By default they keep 10 bits of each factor, which breaks a Cholesky factorisation. A precision
    that the user has set is kept.

    A custom derivative is traced later, so it needs its own decorator.
    """

    @functools.wraps(function)
    def call_in_full_precision(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Output:
        with jax.default_matmul_precision(jax.default_matmul_precision.value or "highest"):
            return function(*args, **kwargs)

    return call_in_full_precision


def preserve_float64[**Parameters, Output](
    function: Callable[Parameters, Output],
) -> Callable[Parameters, Output]:
    """Decorate a function whose first parameter is a fit or a part of one.

    With x64 off, JAX rounds a float64 fit, such as that of a dataframe result, to float32. The
    decorated function then runs with x64 on and returns NumPy arrays, which stay float64. It also
    has `use_full_matmul_precision`.
    """

    function = use_full_matmul_precision(function)

    @functools.wraps(function)
    def call_in_float64(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Output:
        fit = args[0] if args else kwargs.get("fit")
        if jax.enable_x64.value or not _is_float64(fit):
            return function(*args, **kwargs)
        if is_traced((args, list(kwargs.values()))):
            raise InputError(
                "With x64 off, jit, vmap and grad would round this float64 fit to float32. Call "
                'jax.config.update("jax_enable_x64", True) at the top of your program.'
            )
        with jax.enable_x64(True), jax.core.eval_context():
            return copy_to_host(function(*args, **kwargs))

    return call_in_float64
