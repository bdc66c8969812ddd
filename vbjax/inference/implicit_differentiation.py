"""Implicit differentiation of a fixed point.

If s = g(a, s), then ds = (I - dg/ds)^-1 (dg/da) da. The map g is a contraction near s, so the
inverse is the Neumann series in dg/ds. No iteration is stored or unrolled.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Float, Int

from vbjax.backend.precision import use_full_matmul_precision
from vbjax.typing import Array, Flag

Vector = Float[Array, " entry"]
FixedPointMap = Callable[[Any, Any], Any]

MAX_NEUMANN_TERMS = 5000


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def attach_implicit_derivative(
    update: FixedPointMap, inputs: Any, state: Any, converged: Flag
) -> Any:
    """Return `state`, differentiable in `inputs` as the fixed point of `update(inputs, state)`.

    The derivative is NaN unless `converged`, because it is valid only at the fixed point.
    """
    return state


@attach_implicit_derivative.defjvp
@use_full_matmul_precision
def _compute_fixed_point_jvp(
    update: FixedPointMap, primals: tuple[Any, Any, Flag], tangents: tuple[Any, Any, Any]
) -> tuple[Any, Any]:
    inputs, state, converged = primals
    input_tangents = tangents[0]
    state = attach_implicit_derivative(update, inputs, state, converged)
    flat_state, unflatten = ravel_pytree(state)

    def update_flat_state(inputs: Any, flat_state: Vector) -> Vector:
        return ravel_pytree(update(inputs, unflatten(flat_state)))[0]

    _, partial_tangent = jax.jvp(
        lambda inputs: update_flat_state(inputs, flat_state), (inputs,), (input_tangents,)
    )
    _, apply_state_jacobian = jax.linearize(
        functools.partial(update_flat_state, inputs), flat_state
    )
    solve = functools.partial(_solve_neumann_series, converged=converged)
    state_tangent = lax.custom_linear_solve(
        lambda vector: vector - apply_state_jacobian(vector), partial_tangent, solve, solve
    )
    return state, unflatten(state_tangent)


class _NeumannSeries(NamedTuple):
    term: Vector
    partial_sum: Vector
    term_count: Int[Array, ""] | int


def _solve_neumann_series(
    matvec: Callable[[Vector], Vector], right_hand_side: Vector, converged: Flag
) -> Vector:
    """Solve `matvec(x) = right_hand_side`, where `matvec` is the identity minus a contraction.

    The result is NaN if the series does not converge. Unless `converged`, no term is added.
    """

    def exceeds_tolerance(series: _NeumannSeries) -> Flag:
        tolerance = jnp.finfo(series.term.dtype).eps ** 0.7
        return jnp.abs(series.term).max() > tolerance * jnp.abs(series.partial_sum).max()

    def should_continue(series: _NeumannSeries) -> Flag:
        return converged & exceeds_tolerance(series) & (series.term_count < MAX_NEUMANN_TERMS)

    def add_term(series: _NeumannSeries) -> _NeumannSeries:
        term = series.term - matvec(series.term)
        return _NeumannSeries(term, series.partial_sum + term, series.term_count + 1)

    initial_series = _NeumannSeries(right_hand_side, right_hand_side, 0)
    series = lax.while_loop(should_continue, add_term, initial_series)
    # A replication that the derivative excludes has a zero right-hand side. That meets the
    # tolerance, so its result is zero and not NaN.
    return jnp.where(exceeds_tolerance(series), jnp.nan, series.partial_sum)
