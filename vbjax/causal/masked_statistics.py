"""Statistics of the rows that a boolean mask selects, with shapes that do not depend on it."""

from jaxtyping import Bool, Float

from vbjax.backend.indexing import tree_take
from vbjax.backend.namespace import get_namespace
from vbjax.typing import Array, PeriodMask, Scalar, UnitMask


def make_equal_weights(mask: Bool[Array, " item"], like: Array) -> Float[Array, " item"]:
    """Return weights that are equal on `mask` and sum to one, in the dtype of `like`."""
    count = get_namespace(mask).maximum(mask.sum(dtype=like.dtype), 1)
    return mask.astype(like.dtype) / count


def masked_mean(mask: Bool[Array, " item"], values: Array) -> Array:
    """Return the mean of the rows of a vector or matrix that `mask` selects."""
    return make_equal_weights(mask, values) @ values


def masked_median(mask: Bool[Array, " item"], values: Array) -> Array:
    """Return the upper median of the rows of a vector or matrix that `mask` selects."""
    xp = get_namespace(mask, values)
    row_mask = mask.reshape(-1, *(1,) * (values.ndim - 1))
    sorted_values = xp.sort(xp.where(row_mask, values, xp.inf), axis=0)
    return sorted_values[mask.sum() // 2]


def compute_differences(Y: Float[Array, "time column"], periods: PeriodMask) -> tuple[Array, Array]:
    """Return the first differences of `Y` over `periods`, and the mask of rows that hold one."""
    xp = get_namespace(Y, periods)
    # A stable sort makes the selected periods adjacent, whatever padding separates them.
    order = xp.argsort(~periods, stable=True)
    difference_mask = tree_take(periods, order)[1:]
    differences = xp.diff(tree_take(Y, order), axis=0)
    return xp.where(difference_mask[:, None], differences, 0), difference_mask


def has_variation(Y: Float[Array, "time column"], mask: Array) -> Bool[Array, " column"]:
    """Return whether each column of `Y` takes more than one value where `mask` is true."""
    xp = get_namespace(Y, mask)
    return xp.where(mask, Y, -xp.inf).max(axis=0) > xp.where(mask, Y, xp.inf).min(axis=0)


def compute_difference_variance(
    Y: Float[Array, "time unit"], periods: PeriodMask, units: UnitMask
) -> Scalar:
    """Return the variance across `units` of their first differences, averaged over `periods`."""
    shares = make_equal_weights(units, Y)
    differences, difference_mask = compute_differences(Y, periods)
    deviations = differences - (differences @ shares)[:, None]
    return masked_mean(difference_mask, deviations**2) @ shares
