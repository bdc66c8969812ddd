"""Two-way fixed effects in unbalanced panels, and the interpolation of missing outcomes."""

import numpy as np
from jaxtyping import Float

from vbjax.backend.namespace import get_namespace
from vbjax.causal.least_squares import solve_least_squares
from vbjax.causal.masked_statistics import masked_mean
from vbjax.causal.treatment_assignment import CellMask
from vbjax.typing import Array, Panel, PeriodMask, UnitMask

PanelStack = Float[Array, "variable time unit"]


def fit_two_way_effects(
    variables: PanelStack, mask: CellMask
) -> tuple[PanelStack, Float[Array, "variable time"]]:
    """Regress each variable on unit and period effects, using the cells in `mask`.

    Return the fitted values in all cells, and the period effects.
    """
    xp = get_namespace(variables, mask)
    indicator = mask.astype(variables.dtype)
    variables = xp.where(mask[None], variables, 0)
    period_counts = xp.maximum(indicator.sum(axis=0), 1)
    unit_means = variables.sum(axis=1) / period_counts[None]
    # The normal equations of the period effects, with the unit effects concentrated out.
    gram = xp.diag(indicator.sum(axis=1)) - indicator / period_counts[None] @ indicator.T
    right_side = variables.sum(axis=2) - unit_means @ indicator.T
    period_effects = solve_least_squares(gram, right_side.T).T
    unit_effects = unit_means - period_effects @ indicator / period_counts[None]
    return period_effects[:, :, None] + unit_effects[:, None], period_effects


def remove_two_way_effects(variables: PanelStack, mask: CellMask) -> PanelStack:
    """Return the within transformation of each variable, and zero outside `mask`."""
    fitted, _ = fit_two_way_effects(variables, mask)
    return get_namespace(variables, mask).where(mask[None], variables - fitted, 0)


def demean_two_way(Y: Panel, periods: PeriodMask, units: UnitMask) -> Panel:
    """Return a balanced block of `Y` minus its row and column means, and zero outside it."""
    Y = Y - masked_mean(periods, Y)[None]
    Y = Y - masked_mean(units, Y.T)[:, None]
    return get_namespace(Y).where(periods[:, None] & units[None], Y, 0)


def interpolate_in_time(residuals: Panel, mask: CellMask, periods: PeriodMask) -> Panel:
    """Interpolate each column linearly between its cells in `mask`, and flat beyond them."""
    xp = get_namespace(residuals, mask)
    residuals = xp.where(mask, residuals, 0)
    period_number = periods.cumsum(dtype=residuals.dtype)

    def find_nearest(direction: slice) -> tuple[Array, Array]:
        """Return the last observed residual in `direction`, and the inverse of its distance."""
        observed_rows = xp.where(mask[direction], np.arange(len(mask))[:, None], 0)
        nearest_rows = xp.maximum.accumulate(observed_rows, axis=0)
        is_found = xp.take_along_axis(mask[direction], nearest_rows, axis=0)
        times = xp.asarray(period_number[direction])
        distance = abs(times[:, None] - times[nearest_rows])
        weight = xp.where(is_found, 1 / xp.maximum(distance, 1), 0)
        residual = xp.take_along_axis(residuals[direction], nearest_rows, axis=0)
        return residual[direction], weight[direction]

    previous_residual, previous_weight = find_nearest(slice(None))
    next_residual, next_weight = find_nearest(slice(None, None, -1))
    total_weight = previous_weight + next_weight
    weighted_sum = previous_weight * previous_residual + next_weight * next_residual
    return weighted_sum / xp.where(total_weight > 0, total_weight, 1)


def interpolate_missing(Y: Panel, mask: CellMask, periods: PeriodMask) -> Panel:
    """Impute the cells outside `mask` by two-way effects plus linearly interpolated residuals."""
    (fitted,), _ = fit_two_way_effects(Y[None], mask)
    imputed = fitted + interpolate_in_time(Y - fitted, mask, periods)
    return get_namespace(Y, mask).where(mask, Y, imputed)
