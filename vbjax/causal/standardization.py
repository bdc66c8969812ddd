"""The standardised, covariate-adjusted panel on which the estimators work."""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Float, Int

from vbjax.backend.indexing import tree_take
from vbjax.backend.namespace import get_namespace, is_eager
from vbjax.causal.covariates import Covariates, Slopes
from vbjax.causal.fixed_effects import fit_two_way_effects, interpolate_missing
from vbjax.causal.treatment_assignment import (
    CellMask,
    TreatmentAssignment,
    TreatmentMasks,
    find_post_treatment_cells,
    read_assignment,
)
from vbjax.data import PanelData
from vbjax.typing import Array, Flag, Panel, Scalar, Series


class StandardizedInputs(NamedTuple):
    """The standardised outcome and covariates, before the covariate adjustment.

    `untreated` marks the cells that are observed and not treated.
    """

    data: PanelData
    Y: Panel
    X: Covariates
    untreated: CellMask
    assignment: TreatmentAssignment
    location: Scalar
    scale: Scalar
    covariate_scales: Slopes

    @property
    def untreated_Y(self) -> Panel:
        """The outcome, with zeros where it is missing or treated."""
        return get_namespace(self).where(self.untreated, self.Y, 0)


class StandardizedPanel(NamedTuple):
    """A standardised panel net of its covariates. The outcome is `offset + scale * Y`.

    Attributes
    ----------
    Y
        The untreated outcomes. They are imputed where a donor is missing or treated, and zero in
        any other unit's missing or treated cells.
    untreated
        The cells that are observed and not treated.
    outcomes
        All observed outcomes, including the treated cells.
    slopes
        The covariates' slopes, in the data's units.
    location
        The part of `offset` that does not depend on the covariates, over `scale`.
    shared_covariates
        The covariates that vary only over time, if the estimator takes them. They have no slopes.
    has_zero_minimum
        Whether the smallest untreated outcome in the data is zero, and is not a logarithm.
    is_log
        Whether the outcome is a logarithm, whose location is arbitrary.
    unit_weights
        Each cell's weight in the average effect.
    converged
        Whether the estimation of `slopes` converged.
    """

    Y: Panel
    untreated: CellMask
    outcomes: Panel
    offset: Panel
    scale: Scalar
    location: Scalar
    slopes: Slopes
    shared_covariates: Float[Array, "time shared"]
    period_numbers: Int[Array, " time"]
    has_zero_minimum: Flag
    is_log: Flag
    unit_weights: Panel
    traits: Float[Array, "time unit trait"] | None
    assignment: TreatmentAssignment
    converged: Flag

    @property
    def elements_per_fit(self) -> int:
        """The array size by which `map_items` budgets the fit of one unit."""
        return self.Y.size + self.Y.shape[1] ** 2

    def compute_average_offsets(self) -> Float[Array, " treated"]:
        """Return each treated unit's mean outcome under exposure less `scale * (Y + location)`."""
        masks = self.assignment.unit_masks
        indicator = masks.exposure.astype(self.Y.dtype)
        totals = (tree_take(self.offset.T, masks.unit) * indicator).sum(axis=1)
        return totals / indicator.sum(axis=1) - self.scale * self.location

    def get_series(self, masks: TreatmentMasks) -> Series:
        """Return the column of `Y` for `masks.unit`."""
        return tree_take(self.Y.T, masks.unit)


def _standardize_variables(variables: Array, mask: Array) -> tuple[Array, Array, Array]:
    """Return a stack of panels with mean 0 and variance 1 on `mask`, its means and its sds."""
    xp = get_namespace(variables, mask)
    count = mask.sum(dtype=variables.dtype)
    mean = xp.where(mask[None], variables, 0).sum(axis=(1, 2), keepdims=True) / count
    deviations = xp.where(mask[None], variables - mean, 0)
    variance = (deviations**2).sum(axis=(1, 2), keepdims=True) / count
    scale = xp.sqrt(xp.where(variance > 0, variance, 1))
    return (variables - mean) / scale, mean[:, 0, 0], scale[:, 0, 0]


def standardize_covariates(data: PanelData) -> tuple[Covariates, Slopes]:
    """Return the standardised covariates and their scales. Two-way effects impute absent rows."""
    xp = get_namespace(data)
    if data.X is None:
        return xp.zeros((0, *data.Y.shape), data.Y.dtype), xp.ones(0, data.Y.dtype)
    X = xp.moveaxis(data.X, 2, 0)
    observed = xp.isfinite(X).all(axis=0) & data.periods[:, None] & data.units[None]
    X, _, scales = _standardize_variables(xp.where(observed[None], X, 0), observed)
    fitted, _ = fit_two_way_effects(X, observed)
    return xp.where(observed[None], X, fitted), scales


def standardize_inputs(data: PanelData) -> StandardizedInputs:
    """Standardise the outcome on its pre-treatment cells, and each covariate on all cells."""
    xp = get_namespace(data)
    assignment = read_assignment(data)
    untreated = data.observed & ~find_post_treatment_cells(data)
    outcomes = xp.where(data.observed, data.Y, 0)
    pre_cells = untreated & assignment.first_cohort.pre_treatment[:, None]
    (Y,), (location,), (scale,) = _standardize_variables(outcomes[None], pre_cells)
    X, covariate_scales = standardize_covariates(data)
    return StandardizedInputs(data, Y, X, untreated, assignment, location, scale, covariate_scales)


def build_standardized_panel(
    inputs: StandardizedInputs,
    slopes: Slopes,
    converged: Flag,
    impute_donors: Callable[[Panel, CellMask, TreatmentMasks], Panel] | None,
) -> StandardizedPanel:
    """Subtract the covariates' effect and, given `impute_donors`, impute missing donor outcomes."""
    xp = get_namespace(inputs)
    data, untreated, assignment = inputs.data, inputs.untreated, inputs.assignment
    covariate_effect = xp.tensordot(slopes, inputs.X, 1)
    outcomes = xp.where(data.observed, inputs.Y - covariate_effect, 0)
    Y = xp.where(untreated, outcomes, 0)
    donor_cells = data.periods[:, None] & assignment.donors[None]
    missing = donor_cells & ~untreated
    if impute_donors is not None and (not is_eager(xp) or missing.any()):
        imputed = impute_donors(Y, donor_cells & untreated, assignment.first_cohort)
        Y = xp.where(missing, imputed, Y)
    later_cells = data.periods[:, None] & (assignment.controls & assignment.treated)[None]
    if impute_donors is not None and data.donors is not None:
        imputed = interpolate_missing(Y, (donor_cells | later_cells) & untreated, data.periods)
        Y = xp.where(later_cells & ~untreated, imputed, Y)
    unit_weights = xp.ones_like(Y) if data.unit_weights is None else data.unit_weights
    return StandardizedPanel(
        Y=Y,
        untreated=untreated,
        outcomes=outcomes,
        offset=inputs.location + inputs.scale * covariate_effect,
        scale=inputs.scale,
        location=inputs.location / inputs.scale,
        shared_covariates=Y[:, :0],
        period_numbers=data.periods.cumsum()
        if data.period_numbers is None
        else data.period_numbers,
        has_zero_minimum=(xp.where(untreated, data.Y, xp.inf).min() == 0) & (not data.is_log),
        is_log=xp.asarray(data.is_log),
        unit_weights=xp.broadcast_to(unit_weights, Y.shape),
        slopes=slopes * inputs.scale / inputs.covariate_scales,
        traits=data.traits,
        assignment=assignment,
        converged=converged,
    )
