"""`TVPControl`: the model's interface to the inference methods, and its outputs."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Float, Int, PRNGKeyArray

from vbjax.backend.control_flow import map_items, scan
from vbjax.backend.conversion import concrete_to_numpy
from vbjax.backend.indexing import find_span, tree_take
from vbjax.backend.namespace import get_namespace, is_eager
from vbjax.causal.base import COMMON_DIMS, AbstractCounterfactualEstimator
from vbjax.causal.covariates import Covariates, check_covariate_rank, find_shared_covariates
from vbjax.causal.forecast import Forecast, convert_to_posterior
from vbjax.causal.panel_checks import MAX_PERIODS, MAX_UNITS
from vbjax.causal.standardization import (
    StandardizedPanel,
    build_standardized_panel,
    standardize_inputs,
)
from vbjax.causal.treatment_assignment import CellMask, TreatmentMasks
from vbjax.causal.tvp_control import density, prediction, variational
from vbjax.causal.tvp_control.cohort import Cohort
from vbjax.causal.tvp_control.config import CONFIG, HYPERPARAMETER_COUNT
from vbjax.causal.tvp_control.imputation import impute_missing_outcomes
from vbjax.causal.tvp_control.outputs import build_forecast, find_member_indices
from vbjax.causal.tvp_control.posterior import forecast_cohort, map_draws
from vbjax.causal.tvp_control.preparation import build_cohort
from vbjax.causal.tvp_control.seasonality import require_seasonal_periods
from vbjax.causal.tvp_control.variational import Approximation
from vbjax.data import PanelData
from vbjax.inference.mcmc.density_model import AbstractDensityModel
from vbjax.inference.model import AbstractMethod, replace_static_fields
from vbjax.posterior.fit import ObjectiveKind, Status, Uncertainty
from vbjax.posterior.marginals import Empirical, IndependentNormal
from vbjax.posterior.outputs import Posterior
from vbjax.typing import Array, Scalar, Series
from vbjax.validation import Check

CohortParameters = Float[Array, "cohort hyperparameter"]


class PanelProblem(NamedTuple):
    """The panel, and a stack of its cohorts."""

    panel: StandardizedPanel
    cohorts: Cohort


def _map_cohorts(function: Any, *stacks: Any) -> Any:
    """Apply `function` to one entry of each of `stacks` at a time."""
    return map_items(get_namespace(stacks), lambda entries: function(*entries), stacks, 2**62)


def _update_approximation(cohort: Cohort, approximation: Approximation) -> Approximation:
    cohort = cohort.drop_unused_regressors()

    def compute_log_density(draws: Array) -> Array:
        return map_draws(lambda chunk: density.compute_log_density(cohort, chunk), cohort, draws)

    return variational.update_approximation(compute_log_density, approximation)


def _count_span(mask: Array) -> int:
    return len(mask[find_span(mask)])


def _forecast_cohorts(problem: PanelProblem, draws: Array, log_proposals: Array | None) -> Forecast:
    panel, cohorts = problem
    path_count = _count_span(cohorts.post_treatment.any(axis=0))
    forecast = functools.partial(forecast_cohort, path_count=path_count)
    return build_forecast(panel, cohorts, _map_cohorts(forecast, cohorts, draws, log_proposals))


def _approximate_posterior(cohort: Cohort) -> Approximation:
    """Run the steps of `SigmaPointVI` outside the driver, for placebos and other refits."""
    xp = get_namespace(cohort)
    approximation, _ = scan(
        xp,
        lambda approximation, _: (_update_approximation(cohort, approximation), None),
        variational.initialize_approximation(cohort.kurtosis),
        xp.arange(CONFIG.max_steps),
    )
    return approximation


@final
class TVPControl(AbstractCounterfactualEstimator, AbstractDensityModel):
    """A hierarchical state-space model with time-varying donor weights: the default counterfactual.

    With `z` each unit's outcome over a learned power of its level, a treated unit follows::

        z_t = w_t'donors_t + seasonal_t + level_t + AR(1)_t + noise_t.

    The weights are shrunk, and the noise and the donors' shocks have heavy tails. All units share
    the hyperparameters, whose generalised posterior combines the donors' placebo errors with the
    treated units' likelihood. It is fitted by variational Bayes, or by `sampler=vb.NUTS()`.
    Placebos in space and in time calibrate the intervals. The fit is deterministic.

    Its additional outputs are the point estimates `weights` (treated, time, unit) and `trend`
    (treated, time), the counterfactual minus the weighted donors; and two posteriors before
    calibration: `average_counterfactual` (treated) over the treated periods, and
    `hyperparameters` (cohort, hyperparameter) in prior standard deviations.

    Parameters
    ----------
    seasonal_periods : float or sequence of float, optional
        The lengths of the seasonal cycles, in periods, such as `(7, 365.25)` for daily data. `()`
        means none. By default they are those of the dates' calendar, and one integer period up to
        53 that is found in the treated units' data.

    Examples
    --------
    >>> import vbjax as vb
    >>> panel = vb.datasets.prop99()
    >>> study = vb.counterfactual(
    ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.TVPControl()
    ... )
    >>> round(study.att), [round(bound) for bound in study.att_interval]
    (-19, [-29, -9])
    """

    seasonal_periods: tuple[float, ...] | None = eqx.field(static=True)
    calendar_periods: tuple[float, ...] = eqx.field(static=True, repr=False)

    uncertainty: ClassVar[Uncertainty] = "calibrated"
    objective_kind: ClassVar[ObjectiveKind] = "ELBO"
    dims: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **COMMON_DIMS,
        "weights": ("treated", "time", "unit"),
        "trend": ("treated", "time"),
        "average_counterfactual": ("treated",),
        "hyperparameters": ("cohort", "hyperparameter"),
    }
    allows_missing_donors: ClassVar[bool] = True
    needs_controls: ClassVar[bool] = False
    min_pre_periods: ClassVar[int] = 1
    max_shape: ClassVar[tuple[int, int]] = (MAX_PERIODS, MAX_UNITS)

    def __init__(self, seasonal_periods: float | Sequence[float] | None = None) -> None:
        self.seasonal_periods = require_seasonal_periods(seasonal_periods)
        self.calendar_periods = ()

    def get_default_method(self) -> AbstractMethod:
        return SigmaPointVI()

    def bind_calendar(self, seasonal_periods: tuple[float, ...]) -> Self:
        return replace_static_fields(self, calendar_periods=seasonal_periods)

    def select_donor_pool(self, data: PanelData) -> PanelData:
        return replace_static_fields(data, donors=data.units) if data.donors is None else data

    def check_covariates(self, X: Covariates, untreated: CellMask, data: PanelData) -> Check:
        check = check_covariate_rank(X, untreated, "the untreated rows")
        return check._replace(failed=check.failed & ~find_shared_covariates(X, untreated)[0])

    def prepare_panel(self, data: PanelData) -> tuple[Self, StandardizedPanel]:
        inputs = standardize_inputs(self.select_donor_pool(data))
        # An interrupted time series has rows with no untreated unit, and needs their covariates.
        has_untreated = inputs.untreated.any(axis=1)[:, None]
        cells = inputs.untreated | (data.valid_cells & ~has_untreated)
        is_shared, period_means = find_shared_covariates(inputs.X, cells)
        unit_specific = get_namespace(inputs).where(is_shared[:, None, None], 0, inputs.X)
        _, slopes, converged = self.estimate_slopes(
            inputs.untreated_Y, unit_specific, inputs.untreated, inputs.assignment
        )
        panel = build_standardized_panel(inputs._replace(X=unit_specific), slopes, converged, None)
        return self, impute_missing_outcomes(panel._replace(shared_covariates=period_means))

    def _build_cohort(
        self,
        panel: StandardizedPanel,
        masks: TreatmentMasks,
        members: Int[Array, " member"],
        training: Array,
    ) -> Cohort:
        detects_period = self.seasonal_periods is None
        periods = self.calendar_periods if self.seasonal_periods is None else self.seasonal_periods
        return build_cohort(panel, masks, members, training, periods, detects_period)

    def build_problem(self, panel: StandardizedPanel) -> PanelProblem:
        """Return the cohorts of `panel`, whose missing outcomes must be imputed."""
        xp = get_namespace(panel)
        unit_masks, cohort_masks = panel.assignment.unit_masks, panel.assignment.cohort_masks
        is_member = xp.asarray(cohort_masks.cohort)[:, unit_masks.unit]
        is_member = is_member & unit_masks.evaluation.any(axis=1)[None]
        capacity = is_member.sum(axis=1).max() if is_eager(xp) else is_member.shape[1]

        def build(masks: TreatmentMasks, is_member: Array) -> Cohort:
            order = xp.argsort(~is_member, stable=True)[:capacity]
            order, is_selected = xp.where(is_member[order], order, order[0]), is_member[order]
            members, training = tree_take((unit_masks.unit, unit_masks.training), order)
            return self._build_cohort(panel, masks, members, training & is_selected[:, None])

        return PanelProblem(panel, _map_cohorts(build, cohort_masks, is_member))

    def predict_path(self, panel: StandardizedPanel, y: Series, masks: TreatmentMasks) -> Series:
        members = get_namespace(masks).reshape(masks.unit, 1)
        masks = masks._replace(cohort=masks.unit_indicator)
        cohort = self._build_cohort(panel, masks, members, masks.training[None])
        proposals = variational.draw_proposals(_approximate_posterior(cohort))
        path_count = _count_span(cohort.post_treatment)
        return forecast_cohort(cohort, *proposals, path_count).mean[0] - panel.location

    def compute_forecast(self, panel: StandardizedPanel) -> Forecast:
        problem = self.build_problem(impute_missing_outcomes(panel))
        approximations = _map_cohorts(_approximate_posterior, problem.cohorts)
        return _forecast_cohorts(problem, *_map_cohorts(variational.draw_proposals, approximations))

    def initialize_parameters(self, data: PanelData) -> tuple[PanelProblem, CohortParameters]:
        """The parameters are each cohort's hyperparameters, in prior standard deviations."""
        problem = self.build_problem(self.prepare_panel(data)[1])
        shape = (len(problem.cohorts.Y), HYPERPARAMETER_COUNT)
        return problem, jnp.zeros(shape, data.Y.dtype)

    def log_density(self, problem: PanelProblem, parameters: CohortParameters) -> Scalar:
        log_densities = _map_cohorts(
            density.compute_log_density, problem.cohorts, parameters[:, None]
        )
        return log_densities.sum()

    def draw_outputs(
        self, problem: PanelProblem, parameters: CohortParameters, key: PRNGKeyArray
    ) -> dict[str, Array]:
        def predict_average(cohort: Cohort, point: Array) -> prediction.Moments:
            members = prediction.predict_units(cohort, density.fit_model(cohort, point)).members
            return tree_take(members, (0, -1))

        panel, cohorts = problem
        moments = _map_cohorts(predict_average, cohorts, parameters[:, None])
        error, variance = tree_take(moments, find_member_indices(panel, cohorts))
        averages = jnp.sqrt(variance) * jax.random.normal(key, error.shape, error.dtype) - error
        return {
            "hyperparameters": parameters,
            "average_counterfactual": panel.compute_average_offsets() + panel.scale * averages,
        }

    def summarize_draws(self, problem: PanelProblem, draws: dict[str, Array]) -> Posterior:
        parameters = draws["hyperparameters"]
        thinned = parameters[:: max(len(parameters) // (4 * CONFIG.draw_count), 1)].swapaxes(0, 1)
        forecast = _forecast_cohorts(problem, thinned, None)
        sampled = {name: Empirical.from_draws(values) for name, values in draws.items()}
        return convert_to_posterior(
            problem.panel, forecast._replace(outputs=forecast.outputs | sampled)
        )


@final
class SigmaPointVI(AbstractMethod):
    """A fixed number of natural-gradient steps, and then importance sampling from the result.

    It runs in NumPy if the data are concrete. The history is the ELBO before each step.
    """

    max_steps: int = eqx.field(default_factory=lambda: CONFIG.max_steps, static=True)
    tol: float = 0.0
    model_type: ClassVar[type] = TVPControl
    status_at_max_steps: ClassVar[Status] = Status.CONVERGED
    is_unrolled: ClassVar[bool] = True

    def runs_in_numpy(self, model: TVPControl) -> bool:
        return True

    def init(
        self, model: TVPControl, data: PanelData, key: PRNGKeyArray | None
    ) -> tuple[PanelProblem, Approximation]:
        problem = model.build_problem(model.prepare_panel(concrete_to_numpy(data))[1])
        return problem, variational.initialize_approximation(problem.cohorts.kurtosis)

    def step(
        self, model: TVPControl, problem: PanelProblem, state: Approximation
    ) -> tuple[Approximation, Scalar]:
        new_state = _map_cohorts(_update_approximation, problem.cohorts, state)
        return new_state, abs(new_state.mean - state.mean).max()

    def compute_objective(
        self, model: TVPControl, problem: PanelProblem, state: Approximation
    ) -> Scalar:
        # The padding entries of the stack repeat the first cohort.
        xp = get_namespace(problem, state)
        last_index = problem.panel.assignment.cohort_index.max()
        return xp.where(xp.arange(len(state.elbo)) <= last_index, state.elbo, 0).sum()

    def finalize(self, model: TVPControl, problem: PanelProblem, state: Approximation) -> Posterior:
        forecast = _forecast_cohorts(problem, *_map_cohorts(variational.draw_proposals, state))
        outputs = forecast.outputs | {"hyperparameters": IndependentNormal(state.mean, state.sd**2)}
        return jax.device_put(
            convert_to_posterior(problem.panel, forecast._replace(outputs=outputs))
        )
