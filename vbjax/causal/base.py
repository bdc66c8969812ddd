"""The interface of counterfactual estimators."""

import abc
from collections.abc import Hashable, Iterator, Mapping
from typing import ClassVar, Self

import numpy as np
from jaxtyping import Float

from vbjax.causal.covariates import Covariates, Slopes, check_covariate_rank, estimate_cce_slopes
from vbjax.causal.fixed_effects import interpolate_missing
from vbjax.causal.forecast import Forecast, convert_to_posterior
from vbjax.causal.panel_checks import (
    check_observed,
    generate_design_checks,
    generate_panel_checks,
    generate_unit_checks,
    is_without_controls,
)
from vbjax.causal.standardization import (
    StandardizedPanel,
    build_standardized_panel,
    standardize_covariates,
    standardize_inputs,
)
from vbjax.causal.treatment_assignment import (
    CellMask,
    TreatmentAssignment,
    TreatmentMasks,
    find_post_treatment_cells,
    read_assignment,
)
from vbjax.data import PanelData
from vbjax.errors import InputError
from vbjax.inference.closed_form import AbstractClosedFormModel
from vbjax.inference.model import AbstractModel
from vbjax.posterior.outputs import Posterior
from vbjax.typing import Array, Flag, Panel, Series
from vbjax.validation import Check, check_positive, require_shape

MIN_THREADED_PANEL_SIZE = 100_000

COMMON_DIMS: Mapping[str, tuple[str, ...]] = {
    "counterfactual": ("time", "unit"),
    "presence": ("time", "unit"),
    "cumulative": ("time",),
    "att": (),
    "slopes": ("covariate",),
    "placebos": (),
}


class AbstractCounterfactualEstimator(AbstractModel):
    """An estimator of treated units' untreated outcomes from untreated units (donors).

    Attributes
    ----------
    allows_missing_donors
        Whether donors may enter late or leave early. Any estimator imputes the outcomes between.
    needs_complete_history
        Whether a treated unit needs an outcome in every pre-treatment period.
    needs_controls
        Whether an interrupted time series, which has no donors, is unsupported.
    min_pre_periods
        The minimum number of observed pre-treatment periods of a treated unit, given placebos.
    is_exchangeable
        Whether the fit is invariant to the order of the periods, as conformal inference requires.
    max_shape
        The largest numbers of periods and of units, for a cost that grows faster than the panel.
    positive_options
        The names of the fields that must be positive scalars, or None for a data-driven value.
    """

    data_type: ClassVar[type] = PanelData
    dims: ClassVar[Mapping[str, tuple[str, ...]]] = COMMON_DIMS
    allows_missing_donors: ClassVar[bool] = False
    needs_complete_history: ClassVar[bool] = False
    needs_controls: ClassVar[bool] = True
    min_pre_periods: ClassVar[int] = 3
    is_exchangeable: ClassVar[bool] = False
    max_shape: ClassVar[tuple[int, int]] = (2000, 5000)
    positive_options: ClassVar[tuple[str, ...]] = ()

    @property
    def name(self) -> str:
        """The estimator's name in summaries and error messages."""
        return type(self).__name__

    @property
    def trait_names(self) -> list[Hashable]:
        """The columns that a dataframe call reads into `PanelData.traits`."""
        return []

    @abc.abstractmethod
    def predict_path(self, panel: StandardizedPanel, y: Series, masks: TreatmentMasks) -> Series:
        """Return the counterfactual of a unit whose outcome is `y` in the training periods."""

    @abc.abstractmethod
    def compute_forecast(self, panel: StandardizedPanel) -> Forecast:
        """Return the treated units' counterfactuals and the distribution of their errors."""

    def predict_treated_paths(self, panel: StandardizedPanel) -> Float[Array, "treated time"]:
        """Return the mean of `compute_forecast`. An override may skip the inference."""
        return self.compute_forecast(panel).mean

    def bind_calendar(self, seasonal_periods: tuple[float, ...]) -> Self:
        """Return the estimator for dates whose calendar has cycles of these `seasonal_periods`."""
        return self

    def select_donor_pool(self, data: PanelData) -> PanelData:
        """Return `data` with the donors that the estimator takes if `data.donors` is None."""
        return data

    def drop_dated_options(self) -> Self:
        """Return the estimator without the options that hold only for the real adoption date."""
        return self

    def should_use_threads(self, Y: Panel) -> bool:
        """Return whether a placebo fit is mostly compiled code or BLAS, which release the GIL."""
        return Y.size >= MIN_THREADED_PANEL_SIZE

    def generate_unit_checks(self, data: PanelData) -> Iterator[Check]:
        """Yield the checks that single units can fail, as `panel_checks.generate_unit_checks`."""
        yield from generate_unit_checks(data, self.min_pre_periods)
        post_cells = find_post_treatment_cells(data)
        if not self.allows_missing_donors:
            rank = data.periods.cumsum()
            is_edge = data.periods & ((rank == 1) | (rank == rank[-1]))
            donors = read_assignment(data).donors
            yield check_observed(data, is_edge[:, None] & donors[None], self.name)
        if self.needs_complete_history:
            history = data.periods[:, None] & ~post_cells & post_cells.any(axis=0)[None]
            yield check_observed(data, history, self.name)

    def generate_checks(self, data: PanelData) -> Iterator[Check]:
        yield from generate_design_checks(data)
        data = self.select_donor_pool(data)
        yield Check(
            is_without_controls(data) & self.needs_controls,
            f"{self.name} needs a control series. TVPControl, the default, can do without one.",
        )
        for check in self.generate_unit_checks(data):
            yield check._replace(message=f"{{unit}} {check.message}. Correct it, or drop it.")
        yield from generate_panel_checks(data)
        if np.greater(data.Y.shape, self.max_shape).any():
            (period_count, unit_count), (max_periods, max_units) = data.Y.shape, self.max_shape
            raise InputError(
                f"The panel has {period_count:,} periods and {unit_count:,} units; the limits of "
                f"{self.name} are {max_periods:,} and {max_units:,}. Use TVPControl, or aggregate."
            )
        for name in self.positive_options:
            value = getattr(self, name)
            if value is not None:
                require_shape(name, value, ())
                yield check_positive(name, value)
        if data.X is not None:
            X, _ = standardize_covariates(data)
            yield self.check_covariates(X, data.observed & ~find_post_treatment_cells(data), data)

    def check_covariates(self, X: Covariates, untreated: CellMask, data: PanelData) -> Check:
        """Require that `estimate_slopes` can identify the slope of every covariate."""
        return check_covariate_rank(X, untreated, "the untreated rows")

    def estimate_slopes(
        self, Y: Panel, X: Covariates, untreated: CellMask, assignment: TreatmentAssignment
    ) -> tuple[Self, Slopes, Flag]:
        """Return the estimator with any option selected here, the slopes, and convergence."""
        return self, estimate_cce_slopes(Y, X, untreated), np.True_

    def impute_donors(self, Y: Panel, observed: CellMask, masks: TreatmentMasks) -> Panel:
        """Return the donors' outcomes in every period, from their `observed` cells."""
        return interpolate_missing(Y, observed, masks.periods)

    def tune_hyperparameters(self, panel: StandardizedPanel) -> Self:
        """Return the estimator with each data-driven option set. Placebo fits reuse the values."""
        return self

    def prepare_panel(self, data: PanelData) -> tuple[Self, StandardizedPanel]:
        """Return the tuned estimator and the standardised panel."""
        inputs = standardize_inputs(data)
        estimator, slopes, converged = self.estimate_slopes(
            inputs.untreated_Y, inputs.X, inputs.untreated, inputs.assignment
        )
        panel = build_standardized_panel(inputs, slopes, converged, estimator.impute_donors)
        return estimator.tune_hyperparameters(panel), panel


class AbstractDirectEstimator(AbstractCounterfactualEstimator, AbstractClosedFormModel):
    """A counterfactual estimator that is computed in one call, with no steps under the driver."""

    def compute_posterior(self, data: PanelData) -> Posterior:
        estimator, panel = self.prepare_panel(data)
        return convert_to_posterior(panel, estimator.compute_forecast(panel))
