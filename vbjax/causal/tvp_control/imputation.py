"""Imputation of missing outcomes, in time that is linear in the panel and for any mix of units."""

from vbjax.backend.namespace import get_namespace, is_eager
from vbjax.causal.fixed_effects import interpolate_in_time
from vbjax.causal.masked_statistics import masked_median
from vbjax.causal.standardization import StandardizedPanel
from vbjax.causal.treatment_assignment import CellMask
from vbjax.typing import Array, Panel, PeriodMask


def _impute_by_common_factor(Y: Panel, observed: CellMask, periods: PeriodMask) -> Panel:
    """Impute the cells outside `observed` by a loading on one factor, plus interpolated residuals.

    The factor's changes are the medians of the units' standardised changes.
    """
    xp = get_namespace(Y, observed)
    tiny = xp.finfo(Y.dtype).eps ** 2
    # A stable sort makes the periods adjacent, whatever padding separates them.
    order = xp.argsort(~periods, stable=True)
    sorted_Y, is_observed = xp.asarray(Y)[order], xp.asarray(observed)[order]
    has_change = is_observed[1:] & is_observed[:-1]
    changes = xp.where(has_change, xp.diff(sorted_Y, axis=0), 0)
    change_counts = xp.maximum(has_change.sum(axis=0, dtype=Y.dtype), 1)
    sd = xp.sqrt((changes**2).sum(axis=0) / change_counts + tiny)
    ranked = xp.sort(xp.where(has_change, changes / sd[None], xp.finfo(Y.dtype).max), axis=1)
    counts = has_change.sum(axis=1, keepdims=True)
    middle = xp.concatenate([xp.maximum(counts - 1, 0) // 2, counts // 2], axis=1)
    factor_changes = xp.where(counts > 0, xp.take_along_axis(ranked, middle, axis=1), 0).mean(1)
    loadings = factor_changes @ changes / (factor_changes**2 @ has_change.astype(Y.dtype) + tiny)
    has_loading = has_change.any(axis=0)
    typical_loading = masked_median(has_loading | ~has_loading.any(), loadings)
    loadings = xp.where(has_loading, loadings, typical_loading)
    factor: Array = xp.concatenate([xp.zeros_like(factor_changes[:1]), factor_changes.cumsum()])
    fitted = xp.outer(factor[xp.argsort(order)], loadings)
    return fitted + interpolate_in_time(Y - fitted, observed, periods)


def impute_missing_outcomes(panel: StandardizedPanel) -> StandardizedPanel:
    """Return the panel with a value in every cell of a donor, and before each unit's treatment."""
    xp = get_namespace(panel)
    assignment = panel.assignment
    periods = assignment.periods
    cohorts = assignment.cohort_masks
    is_pre_treatment = (cohorts.pre_treatment[:, :, None] & cohorts.cohort[:, None]).any(axis=0)
    missing = (is_pre_treatment | periods[:, None] & assignment.controls[None]) & ~panel.untreated
    if is_eager(xp) and not missing.any():
        return panel
    imputed = _impute_by_common_factor(panel.Y, panel.untreated, periods)
    return panel._replace(Y=xp.where(missing, imputed, panel.Y))
