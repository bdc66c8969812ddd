"""A VAR as the model of a unit and its closest donors."""

from collections.abc import Iterator, Mapping
from typing import ClassVar, cast, final

import equinox as eqx
import jax

from vbjax.backend import linalg
from vbjax.backend.indexing import tree_take
from vbjax.backend.namespace import get_namespace, is_eager
from vbjax.causal.base import COMMON_DIMS, AbstractDirectEstimator
from vbjax.causal.estimators.base import AbstractPlaceboEstimator, PointEstimate
from vbjax.causal.estimators.submodel import fit_submodel
from vbjax.causal.masked_statistics import (
    compute_difference_variance,
    has_variation,
    masked_mean,
)
from vbjax.causal.nonnegative_least_squares import solve_simplex_weights
from vbjax.causal.standardization import StandardizedPanel
from vbjax.causal.treatment_assignment import TreatmentAssignment, TreatmentMasks, read_assignment
from vbjax.data import PanelData, SeriesData
from vbjax.models.var import simulation
from vbjax.models.var.equations import VARPosterior
from vbjax.models.var.model import TVPVAR
from vbjax.posterior.fit import Fit
from vbjax.typing import Array, Panel, PeriodMask, Series
from vbjax.validation import Check, require_count, require_instance

FORECAST_DRAWS = 200


def _forecast_given_donors(fit: Fit, Y: Array, masks: TreatmentMasks) -> Series:
    """Return the median forecast of `Y[:, 0]` given the other columns, in post-treatment rows."""
    xp = get_namespace(fit, Y, masks)
    post_treatment = masks.post_treatment
    post_first = xp.argsort(~post_treatment, stable=True)
    horizon = int(post_treatment.sum()) if is_eager(get_namespace(masks)) else len(Y)
    donor_paths = xp.where(post_treatment[:, None], Y[:, 1:], xp.nan)
    donor_paths = tree_take(donor_paths, post_first[:horizon])
    no_exogenous = donor_paths[:, :0]
    donor_columns = tuple(range(1, Y.shape[1]))
    key = jax.random.key(0)
    forecast = simulation.simulate_conditional_paths(
        cast(VARPosterior, fit.posterior.joint),
        no_exogenous,
        donor_paths,
        key,
        donor_columns,
        FORECAST_DRAWS,
    )
    # The median is robust to draws with explosive coefficients.
    median = xp.nanmedian(xp.asarray(forecast.draws)[:, 0], axis=1)
    return median[xp.maximum(post_treatment.cumsum() - 1, 0)]


@final
class DonorVAR(AbstractPlaceboEstimator, AbstractDirectEstimator):
    """A VAR of a unit and its closest donors, forecast conditionally on the donors' outcomes.

    The mean of the remaining donors is subtracted from every series, which removes common trends.
    After treatment the counterfactual is the median conditional forecast. Before treatment it is
    the expectation given the lags and the donors' current outcomes. `vb.counterfactual` applies
    this wrapper to a `TVPVAR` automatically.

    Parameters
    ----------
    model : TVPVAR
        The VAR, which is fitted to the pre-treatment periods.
    donors : int, default 2
        The maximum number of donors in the VAR. They are those with the largest weights in a
        ridge-penalised synthetic control.

    Examples
    --------
    >>> import vbjax as vb
    >>> panel = vb.datasets.prop99()
    >>> panel = panel[panel["state"].isin(["California", "Colorado", "Montana", "Utah"])]
    >>> method = vb.DonorVAR(vb.TVPVAR(select=False), donors=1)
    >>> study = vb.counterfactual(
    ...     panel, "cigsale", "state", "year", treatment="treated", method=method
    ... )
    >>> study.att < 0
    True
    """

    model: TVPVAR
    donors: int = eqx.field(default=2, static=True)

    dims: ClassVar[Mapping[str, tuple[str, ...]]] = COMMON_DIMS
    max_placebos: ClassVar[int] = 25
    needs_complete_history: ClassVar[bool] = True

    def __check_init__(self) -> None:
        require_instance("model", self.model, TVPVAR, "a VAR, such as vb.TVPVAR()")
        require_count("donors", self.donors, 50)

    @property
    def name(self) -> str:
        return "TVPVAR"

    @property
    def min_pre_periods(self) -> int:  # type: ignore[override]
        return self.model.lags + self.donors + 2

    def should_use_threads(self, Y: Panel) -> bool:
        return True

    def generate_checks(self, data: PanelData) -> Iterator[Check]:
        yield from super().generate_checks(data)
        yield from self.model.equation.generate_hyperparameter_checks()
        assignment = read_assignment(data)
        pre_treatment = assignment.first_cohort.pre_treatment
        yield Check(
            data.units & ~has_variation(data.Y, pre_treatment[:, None]),
            "{unit} is constant before treatment, but every series of a VAR must vary.",
            ("unit",),
        )
        # A placebo needs one spare donor, but a panel with a single donor column has no placebos.
        spare_count = 0 if data.Y.shape[1] == data.most_treated + 1 else 1
        yield Check(
            assignment.donors.sum() < self._count_donors(assignment) + spare_count,
            "Padding leaves too few donors for this VAR and its placebos. Lower donors=.",
        )

    def estimate_unit(
        self, panel: StandardizedPanel, y: Series, masks: TreatmentMasks
    ) -> PointEstimate:
        xp = get_namespace(self, panel, masks)
        selected, weights = self._select_donors(panel, y, masks)
        is_unselected = (xp.arange(len(weights))[:, None] != selected[None]).all(axis=1)
        common_trend = masked_mean(masks.donors & is_unselected, panel.Y.T)
        Y = xp.concatenate([y[None], tree_take(panel.Y.T, selected)]).T - common_trend[:, None]
        fit = fit_submodel(self.model, SeriesData(Y, valid=masks.pre_treatment))
        forecast = common_trend + _forecast_given_donors(fit, Y, masks)
        fitted = y - self._compute_conditional_residuals(fit, Y, masks.pre_treatment)
        path = xp.where(masks.post_treatment, forecast, fitted)
        return PointEstimate(path, weights, converged=fit.converged)

    def _count_donors(self, assignment: TreatmentAssignment) -> int:
        """Return the number of donors in the VAR, given that a placebo's pool has one fewer."""
        donor_column_count = len(assignment.donors) - len(assignment.cohort_index)
        return max(1, min(self.donors, donor_column_count - 1))

    def _select_donors(
        self, panel: StandardizedPanel, y: Series, masks: TreatmentMasks
    ) -> tuple[Array, Array]:
        """Return the indices of the VAR's donors, and the weights that ranked them."""
        xp = get_namespace(panel, masks)
        differences = masks.demean_columns(panel.Y - y[:, None])
        variance = compute_difference_variance(panel.Y, masks.pre_treatment, masks.donors)
        ridge = variance * masks.training.sum(dtype=y.dtype)
        weights = solve_simplex_weights(differences, masks.donors, ridge)
        # The distance breaks ties among donors with zero weight, and identifies duplicates.
        distance = (differences**2).sum(axis=0).round(9)
        order = xp.lexsort((distance, xp.where(masks.donors, -weights.round(6), 1)))
        is_duplicate = xp.append(False, xp.diff(distance[order]) == 0)
        is_excluded = is_duplicate | ~tree_take(masks.donors, order)
        positions = xp.argsort(is_excluded, stable=True)[: self._count_donors(panel.assignment)]
        return order[positions], weights

    def _compute_conditional_residuals(self, fit: Fit, Y: Array, sample: PeriodMask) -> Series:
        """Return `Y[:, 0]` minus its expectation given the lags and the other columns.

        The residual is zero outside `sample`, and in its first `lags` periods.
        """
        xp = get_namespace(fit, Y, sample)
        lags = self.model.lags
        sample_first = xp.argsort(~sample, stable=True)
        position = sample.cumsum() - 1
        lagged = [
            tree_take(Y, sample_first[xp.maximum(position - lag, 0)]) for lag in range(1, lags + 1)
        ]
        regressors = xp.concatenate([xp.ones_like(Y[:, :1]), *lagged], axis=1)
        residuals = Y - (fit.posterior["coef"].mean @ regressors[:, :, None])[:, :, 0]
        has_lags = sample & (position >= lags)
        identity = xp.eye(Y.shape[1], dtype=Y.dtype)[None]
        covariance = xp.where(has_lags[:, None, None], fit.posterior["covariance"].mean, identity)
        weighted_donor_residuals = linalg.solve(covariance[:, 1:, 1:], residuals[:, 1:, None])
        expected = covariance[:, :1, 1:] @ weighted_donor_residuals
        return xp.where(has_lags, residuals[:, 0] - expected[:, 0, 0], 0)
