"""Difference in differences, and synthetic difference in differences."""

from collections.abc import Mapping
from typing import ClassVar, Self, final

import equinox as eqx
import numpy as np

from vbjax.backend.namespace import get_namespace
from vbjax.causal.base import AbstractDirectEstimator
from vbjax.causal.covariates import Covariates, Slopes, estimate_pooled_slopes
from vbjax.causal.estimators.base import (
    INTERVALS,
    WEIGHT_DIMS,
    AbstractPlaceboEstimator,
    PointEstimate,
)
from vbjax.causal.fixed_effects import fit_two_way_effects, remove_two_way_effects
from vbjax.causal.masked_statistics import compute_differences, make_equal_weights, masked_mean
from vbjax.causal.nonnegative_least_squares import solve_simplex_weights
from vbjax.causal.panel_checks import MAX_UNITS
from vbjax.causal.standardization import StandardizedPanel
from vbjax.causal.treatment_assignment import CellMask, TreatmentAssignment, TreatmentMasks
from vbjax.typing import Flag, Panel, Scalar, Series
from vbjax.validation import require_choice


@final
class DiD(AbstractPlaceboEstimator, AbstractDirectEstimator):
    """Difference in differences against the never-treated units.

    With `m_t` the donors' mean outcome, a treated unit's counterfactual is::

        y_t(0) = m_t + mean over pre-treatment periods s of (y_s - m_s).

    No treated unit serves as a control, so staggered adoption with dynamic effects does not bias
    it as it does a two-way fixed-effects regression. Its additional output is `weights`
    (treated, unit).

    Examples
    --------
    >>> import vbjax as vb
    >>> panel = vb.datasets.prop99()
    >>> study = vb.counterfactual(
    ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.DiD()
    ... )
    >>> round(study.att, 2)
    -27.35
    """

    allows_missing_donors: ClassVar[bool] = True
    max_shape: ClassVar[tuple[int, int]] = (5000, MAX_UNITS)
    min_pre_periods: ClassVar[int] = 1
    is_exchangeable: ClassVar[bool] = True

    def estimate_slopes(
        self, Y: Panel, X: Covariates, untreated: CellMask, assignment: TreatmentAssignment
    ) -> tuple[Self, Slopes, Flag]:
        within_X = remove_two_way_effects(X, untreated) if len(X) else X
        return self, estimate_pooled_slopes(Y, within_X), np.True_

    def impute_donors(self, Y: Panel, observed: CellMask, masks: TreatmentMasks) -> Panel:
        (fitted,), _ = fit_two_way_effects(Y[None], observed)
        return fitted

    def estimate_unit(
        self, panel: StandardizedPanel, y: Series, masks: TreatmentMasks
    ) -> PointEstimate:
        weights = make_equal_weights(masks.donors, y)
        donor_mean = panel.Y @ weights
        return PointEstimate(donor_mean + masks.compute_training_mean(y - donor_mean), weights)


def _compute_ridge_penalty(Y: Panel, masks: TreatmentMasks) -> Scalar:
    """Return the penalty on the unit weights of synthetic DiD: zeta^2 T_pre in the paper."""
    xp = get_namespace(Y, masks)
    differences, difference_mask = compute_differences(Y, masks.pre_treatment)
    count = difference_mask.sum(dtype=Y.dtype) * masks.donors.sum(dtype=Y.dtype)
    mean = masked_mean(masks.donors, masked_mean(difference_mask, differences))
    mean_square = masked_mean(masks.donors, masked_mean(difference_mask, (differences - mean) ** 2))
    variance = mean_square * count / xp.maximum(count - 1, 1)
    treated_cell_count = masks.cohort.sum(dtype=Y.dtype) * masks.exposure.sum(dtype=Y.dtype)
    return xp.sqrt(treated_cell_count) * variance * masks.training.sum(dtype=Y.dtype)


@final
class SyntheticDiD(AbstractPlaceboEstimator, AbstractDirectEstimator):
    """Synthetic difference in differences, with the published penalty, solved exactly.

    With `x_t` the donors' outcomes, a treated unit's counterfactual is::

        y_t(0) = w'x_t + sum over pre-treatment periods s of lambda_s (y_s - w'x_s).

    The unit weights `w` make the donors parallel to the mean of the units with the same adoption
    date. The time weights `lambda` make the pre-treatment periods resemble the later ones. Its
    additional outputs are `weights` (treated, unit) and `time_weights` (treated, time).

    Parameters
    ----------
    intervals : {"calibrated", "published"}, default "calibrated"
        "calibrated" rescales each placebo to the treated unit's noise. "published" is the authors'
        placebo standard error, which is too small for a unit that is noisier than the donors.

    References
    ----------
    Arkhangelsky, Athey, Hirshberg, Imbens and Wager (2021). Synthetic difference-in-differences.
    American Economic Review 111(12).

    Examples
    --------
    >>> import vbjax as vb
    >>> panel = vb.datasets.prop99()
    >>> method = vb.SyntheticDiD(intervals="published")
    >>> study = vb.counterfactual(
    ...     panel, "cigsale", "state", "year", treatment="treated", method=method
    ... )
    >>> round(study.att, 1), round(study.standard_error, 2)
    (-15.6, 9.37)
    """

    intervals: str = eqx.field(default="calibrated", static=True)

    dims: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **WEIGHT_DIMS,
        "time_weights": ("treated", "time"),
    }
    min_pre_periods: ClassVar[int] = 2
    needs_complete_history: ClassVar[bool] = True

    def __check_init__(self) -> None:
        require_choice("intervals", self.intervals, INTERVALS)

    @property
    def rescales_placebos(self) -> bool:
        return self.intervals != "published"

    def estimate_unit(
        self, panel: StandardizedPanel, y: Series, masks: TreatmentMasks
    ) -> PointEstimate:
        xp = get_namespace(panel, masks)
        Y, donors = panel.Y, masks.donors
        cohort_mean = masked_mean(masks.cohort, Y.T)
        unit_differences = masks.demean_columns(Y - cohort_mean[:, None])
        unit_weights = solve_simplex_weights(
            unit_differences, donors, _compute_ridge_penalty(Y, masks)
        )

        period_differences = (Y - masked_mean(masks.exposure, Y)[None]).T
        demeaned = period_differences - masked_mean(donors, period_differences)[None]
        time_weights = solve_simplex_weights(xp.where(donors[:, None], demeaned, 0), masks.training)

        synthetic = Y @ unit_weights
        path = synthetic + time_weights @ (y - synthetic)
        return PointEstimate(path, unit_weights, {"time_weights": time_weights})
