"""First-order linear recurrences, elementwise along the first axis."""

import math

import numpy as np
from jax import lax
from jaxtyping import Float

from vbjax.backend.control_flow import scan
from vbjax.backend.devices import choose_by_device
from vbjax.backend.namespace import get_namespace, is_eager
from vbjax.typing import Array

TimeArray = Float[Array, "time *rest"]

# Below this many values in a period, NumPy's overhead per operation exceeds the arithmetic.
MAX_BLOCKED_WIDTH = 256
MIN_BLOCKED_PERIODS = 64


def solve_recurrence(
    transition: TimeArray,
    forcing: TimeArray,
    initial: Float[Array, "*rest"] | float,
    *,
    reverse: bool = False,
) -> TimeArray:
    """Solve x[t] = transition[t] x[t - 1] + forcing[t], with `initial` before the first period.

    If `reverse`, x[t] depends on x[t + 1], and `initial` follows the last period.
    """
    xp = get_namespace(transition, forcing, initial)
    initial_state = xp.broadcast_to(xp.asarray(initial, forcing.dtype), forcing.shape[1:])
    if is_eager(xp):
        is_narrow = len(forcing) >= MIN_BLOCKED_PERIODS and initial_state.size < MAX_BLOCKED_WIDTH
        solve = solve_in_blocks if is_narrow else solve_sequential
        return solve(transition, forcing, initial_state, reverse)
    # A GPU launches a kernel for every step of a sequential scan.
    solve = choose_by_device(cpu=solve_sequential, accelerator=solve_associative_scan)
    return solve(transition, forcing, initial_state, reverse)


def solve_sequential(
    transition: TimeArray, forcing: TimeArray, initial: Array, reverse: bool
) -> TimeArray:
    """Solve the recurrence in T sequential steps."""

    def step(previous: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        slope, offset = inputs
        current = slope * previous + offset
        return current, current

    xp = get_namespace(transition, forcing, initial)
    _, solution = scan(xp, step, initial, (transition, forcing), reverse=reverse)
    return solution


def solve_in_blocks(
    transition: TimeArray, forcing: TimeArray, initial: Array, reverse: bool
) -> TimeArray:
    """Solve the recurrence in 2 sqrt(T) NumPy steps: within all blocks, then across them."""
    direction = -1 if reverse else 1
    period_count, *rest = forcing.shape
    length = math.isqrt(period_count)

    def split_periods(values: Array) -> Array:
        padding = np.zeros((-period_count % length, *rest), values.dtype)
        blocks = np.concatenate([values[::direction], padding]).reshape(-1, length, *rest)
        return blocks.swapaxes(0, 1)  # type: ignore[return-value]

    slopes, offsets = split_periods(transition), split_periods(forcing)
    offsets = solve_sequential(
        slopes, offsets, get_namespace(offsets).zeros_like(offsets[0]), False
    )
    slopes = slopes.cumprod(axis=0)
    block_ends = solve_sequential(slopes[-1], offsets[-1], initial, False)
    solution = offsets + slopes * shift_forward(block_ends, initial)[None]
    return solution.swapaxes(0, 1).reshape(-1, *rest)[:period_count][::direction]


def solve_associative_scan(
    transition: TimeArray, forcing: TimeArray, initial: Array, reverse: bool
) -> TimeArray:
    """Solve the recurrence in O(log T) parallel steps, by composing its affine maps."""

    def compose(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        first_slope, first_offset = first
        second_slope, second_offset = second
        return second_slope * first_slope, second_slope * first_offset + second_offset

    slopes, offsets = lax.associative_scan(compose, (transition, forcing), reverse=reverse)
    return slopes * initial[None] + offsets


def shift_forward(values: TimeArray, initial: Array | float) -> Array:
    """Return `values` lagged by one period, with `initial` in the first."""
    xp = get_namespace(values, initial)
    first_row = xp.broadcast_to(xp.asarray(initial, values.dtype), values.shape[1:])
    return xp.concatenate([first_row[None], values[:-1]])


def shift_backward(values: TimeArray) -> TimeArray:
    """Return `values` led by one period, with zero in the last."""
    xp = get_namespace(values)
    return xp.concatenate([values[1:], xp.zeros_like(values[:1])])
