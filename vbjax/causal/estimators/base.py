"""Point estimators whose uncertainty comes from in-space placebos."""

import abc
from collections.abc import Iterator, Mapping
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Float

from vbjax.backend.control_flow import map_items
from vbjax.backend.indexing import tree_take
from vbjax.backend.namespace import get_namespace, is_eager
from vbjax.causal.base import COMMON_DIMS, AbstractCounterfactualEstimator
from vbjax.causal.forecast import Forecast
from vbjax.causal.inference import placebo
from vbjax.causal.inference.placebo import PlaceboIndices, PlaceboMask
from vbjax.causal.masked_statistics import compute_differences, masked_mean
from vbjax.causal.standardization import StandardizedPanel
from vbjax.causal.treatment_assignment import (
    TreatmentMasks,
    read_assignment,
)
from vbjax.causal.tvp_control.model import TVPControl
from vbjax.data import PanelData
from vbjax.posterior.fit import Uncertainty
from vbjax.posterior.marginals import Marginal, Point
from vbjax.typing import Array, Flag, PeriodMask, Series
from vbjax.validation import Check

# With fewer donors than this, no cohort may outnumber them.
MIN_DONORS = 10
# The placebo count times the panel size is capped, but not below MIN_PLACEBO_LIMIT placebos.
MAX_PLACEBO_CELLS = 4_000_000
MIN_PLACEBO_LIMIT = 50

# The weight, in periods, of the typical placebo's noise variance in each unit's.
VARIANCE_PRIOR_COUNT = 4

INTERVALS = ("calibrated", "published")
WEIGHT_DIMS = {**COMMON_DIMS, "weights": ("treated", "unit")}


class PointEstimate(NamedTuple):
    """A unit's standardised counterfactual, or a stack of them.

    Attributes
    ----------
    weights
        The post-treatment donor weights; equal weights if the estimator has none.
    details
        Further estimates by name. Those that the estimator lists in `dims` become outputs.
    """

    path: Float[Array, "*treated time"]
    weights: Float[Array, "*treated unit"]
    details: Mapping[str, Array] = {}
    converged: Flag = np.True_


def _compute_noise_variance(
    residuals: Array, relative_outcomes: Array, periods: PeriodMask
) -> Array:
    """Return each column's MSPE plus the mean squared first difference of `relative_outcomes`."""
    differences, difference_mask = compute_differences(relative_outcomes, periods)
    mspe = masked_mean(periods, residuals**2)
    return mspe + masked_mean(difference_mask, differences**2) + np.finfo(residuals.dtype).eps


def _rescale_placebo_errors(
    panel: StandardizedPanel,
    masks: TreatmentMasks,
    path: Series,
    errors: Array,
    units: PlaceboIndices,
    placebo_mask: PlaceboMask,
) -> Array:
    """Scale each placebo's errors to the pre-treatment noise variance of the treated unit."""
    xp = get_namespace(panel, masks, path, errors)
    donor_mean = masked_mean(masks.donors, panel.Y.T)
    y = panel.get_series(masks)
    treated_variance = _compute_noise_variance(
        (y - path)[:, None], (y - donor_mean)[:, None], masks.training
    )
    relative_outcomes = tree_take(panel.Y.T, units).T - donor_mean[:, None]
    placebo_variance = _compute_noise_variance(errors.T, relative_outcomes, masks.pre_treatment)
    period_count = masks.training.sum(dtype=y.dtype)
    typical_variance = masked_mean(placebo_mask, xp.sqrt(placebo_variance)) ** 2
    shrinkage = typical_variance * VARIANCE_PRIOR_COUNT / xp.maximum(period_count - 1, 1)
    variance_ratio = (treated_variance + shrinkage) / (placebo_variance + shrinkage)
    rescaled = errors * xp.sqrt(variance_ratio)[:, None]
    return placebo.winsorize_placebo_errors(rescaled, placebo_mask, masks.post_treatment)


class AbstractPlaceboEstimator(AbstractCounterfactualEstimator):
    """An estimator whose intervals come from the distribution of the donors' placebo errors.

    Their mean square is the variance of a Student t whose degrees of freedom grow with the number
    of placebos. A single donor allows no placebo, so the error distribution then comes from the
    `TVPControl` model of the pair.

    Attributes
    ----------
    max_placebos
        The maximum number of donors that serve as placebos.
    """

    uncertainty: ClassVar[Uncertainty] = "frequentist"
    dims: ClassVar[Mapping[str, tuple[str, ...]]] = WEIGHT_DIMS
    max_placebos: ClassVar[int] = 200

    @property
    def rescales_placebos(self) -> bool:
        """Whether each placebo is rescaled to the treated unit's pre-treatment noise variance.

        Otherwise the errors are only centred, and a noisy unit's intervals are too narrow.
        """
        return True

    @abc.abstractmethod
    def estimate_unit(
        self, panel: StandardizedPanel, y: Series, masks: TreatmentMasks
    ) -> PointEstimate:
        """Return the counterfactual of one unit. Only the training periods of `y` may be read."""

    def estimate_treated_units(self, panel: StandardizedPanel) -> PointEstimate:
        """Return the stacked counterfactuals of all treated units."""
        return map_items(
            get_namespace(self, panel),
            lambda masks: self.estimate_unit(panel, panel.get_series(masks), masks),
            panel.assignment.unit_masks,
            panel.elements_per_fit,
        )

    def predict_path(self, panel: StandardizedPanel, y: Series, masks: TreatmentMasks) -> Series:
        return self.estimate_unit(panel, y, masks).path

    def predict_treated_paths(self, panel: StandardizedPanel) -> Float[Array, "treated time"]:
        return self.estimate_treated_units(panel).path

    def build_outputs(
        self, panel: StandardizedPanel, estimate: PointEstimate
    ) -> dict[str, Marginal]:
        """Return the estimator's additional outputs, in the data's units."""
        candidates = {"weights": estimate.weights, **estimate.details}
        return {name: Point(values) for name, values in candidates.items() if name in self.dims}

    def generate_checks(self, data: PanelData) -> Iterator[Check]:
        yield from super().generate_checks(data)
        assignment = read_assignment(data)
        donor_count = assignment.donors.sum()
        yield Check(
            donor_count < assignment.cohort_masks.cohort.sum(axis=1).max().clip(max=MIN_DONORS),
            "A placebo standard error needs as many donors as treated units with one adoption "
            f"date, or at least {MIN_DONORS} donors. TVPControl can estimate this design.",
        )
        eligible_count = placebo.find_eligible_donors(data.observed, assignment.first_cohort).sum()
        if not is_eager(get_namespace(data)) and data.Y.shape[1] > 2:
            yield Check(
                eligible_count < 2,
                "Under jit, vmap or grad, a panel of more than two units needs two placebos.",
            )

    def compute_forecast(self, panel: StandardizedPanel) -> Forecast:
        return self.build_forecast(panel, self.estimate_treated_units(panel))

    def build_forecast(self, panel: StandardizedPanel, estimate: PointEstimate) -> Forecast:
        """Return the treated units' `estimate` with an error distribution from placebos."""
        xp = get_namespace(self, panel)
        first_cohort = panel.assignment.first_cohort
        eligible = placebo.find_eligible_donors(panel.untreated, first_cohort)
        if panel.Y.shape[1] == 2 or (is_eager(xp) and eligible.sum() < 2):
            return self._build_forecast_without_placebos(panel, estimate)
        size_limit = max(MIN_PLACEBO_LIMIT, MAX_PLACEBO_CELLS // panel.Y.size)
        max_count = min(self.max_placebos, size_limit)
        units, placebo_mask = placebo.select_placebos(panel.Y, first_cohort, eligible, max_count)
        placebo_errors = placebo.compute_placebo_errors(self, panel, units)
        errors_by_unit = tree_take(placebo_errors, panel.assignment.cohort_index)
        placebo_count = placebo_mask.sum()
        return Forecast(
            mean=estimate.path,
            errors=self._build_error_paths(
                panel, estimate.path, errors_by_unit, units, placebo_mask
            ),
            df=placebo_count.astype(placebo_errors.dtype) - 1,
            weights=estimate.weights,
            placebo_count=placebo_count,
            outputs=self.build_outputs(panel, estimate),
            heavy_tails=np.bool_(self.rescales_placebos),
            converged=estimate.converged.all(),
            placebo_errors=placebo_errors,
        )

    def _build_forecast_without_placebos(
        self, panel: StandardizedPanel, estimate: PointEstimate
    ) -> Forecast:
        """Use the errors of `TVPControl`, plus its difference from `estimate` as one more path."""
        xp = get_namespace(self, panel)
        reference = TVPControl().compute_forecast(panel)
        post_treatment = panel.assignment.unit_masks.post_treatment
        difference = xp.where(post_treatment, estimate.path - reference.mean, 0)
        return reference._replace(
            mean=estimate.path,
            errors=xp.concatenate([reference.errors, difference[:, None]], axis=1),
            weights=estimate.weights,
            placebo_count=xp.zeros_like(reference.placebo_count),
            outputs=self.build_outputs(panel, estimate),
            converged=estimate.converged.all(),
        )

    def _build_error_paths(
        self,
        panel: StandardizedPanel,
        paths: Array,
        placebo_errors: Array,
        units: PlaceboIndices,
        placebo_mask: PlaceboMask,
    ) -> Array:
        """Return `Forecast.errors`, from the placebo errors at each treated unit's date."""
        xp = get_namespace(panel, paths, placebo_errors)

        def build_unit_paths(unit: tuple[TreatmentMasks, Series, Array]) -> Array:
            masks, path, errors = unit
            if self.rescales_placebos:
                errors = _rescale_placebo_errors(panel, masks, path, errors, units, placebo_mask)
            else:
                errors = errors - masked_mean(placebo_mask, errors)[None]
            placebo_count = placebo_mask.sum(dtype=panel.Y.dtype)
            return xp.where(placebo_mask[:, None], errors, 0) / xp.sqrt(placebo_count)

        treated_units = (panel.assignment.unit_masks, paths, placebo_errors)
        return map_items(xp, build_unit_paths, treated_units, placebo_errors[0].size)
