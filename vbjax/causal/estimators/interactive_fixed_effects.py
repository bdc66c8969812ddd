"""Interactive fixed effects (generalised synthetic control), by alternating least squares."""

import functools
from collections.abc import Iterator, Mapping
from typing import ClassVar, NamedTuple, Self, final

import equinox as eqx
import numpy as np

from vbjax.backend import linalg
from vbjax.backend.control_flow import map_items
from vbjax.backend.conversion import as_array
from vbjax.backend.indexing import tree_take
from vbjax.backend.namespace import get_namespace, is_eager, is_traced
from vbjax.causal.base import COMMON_DIMS
from vbjax.causal.covariates import Covariates, Slopes, check_covariate_rank, estimate_pooled_slopes
from vbjax.causal.estimators.base import PointEstimate
from vbjax.causal.estimators.iterative import AbstractIterativeEstimator
from vbjax.causal.fixed_effects import demean_two_way, interpolate_missing, remove_two_way_effects
from vbjax.causal.forecast import convert_to_posterior
from vbjax.causal.least_squares import solve_least_squares
from vbjax.causal.masked_statistics import make_equal_weights
from vbjax.causal.panel_checks import MAX_PERIODS
from vbjax.causal.standardization import (
    StandardizedInputs,
    StandardizedPanel,
    build_standardized_panel,
    standardize_inputs,
)
from vbjax.causal.treatment_assignment import (
    CellMask,
    TreatmentAssignment,
    TreatmentMasks,
    read_assignment,
)
from vbjax.data import PanelData
from vbjax.inference.model import replace_static_fields
from vbjax.posterior.marginals import Marginal, Point
from vbjax.posterior.outputs import Posterior
from vbjax.typing import Array, Flag, Panel, Scalar, Series
from vbjax.validation import Check, require_count

MAX_SELECTED_FACTORS = 5
MAX_STEPS = 5000
TOLERANCE = 1e-8


class AlternationState(NamedTuple):
    """The slopes, and the outcomes minus the covariates' effect with the donors' cells imputed."""

    slopes: Slopes
    adjusted: Panel


class AlternationProblem(NamedTuple):
    """The donors' data. `interpolated` holds the starting values of their missing outcomes."""

    Y: Panel
    X: Covariates
    within_X: Covariates
    observed: CellMask
    masks: TreatmentMasks
    factor_count: Scalar
    interpolated: Panel


class AlternationContext(NamedTuple):
    """The inputs that stay fixed under the driver. `estimator` has its factor count set."""

    estimator: "InteractiveFixedEffects"
    inputs: StandardizedInputs
    alternation: AlternationProblem


def _compute_components(Y: Panel, masks: TreatmentMasks) -> tuple[Array, Panel]:
    """Return the donors' principal components, and their outcomes minus the fixed effects."""
    demeaned = demean_two_way(Y, masks.periods, masks.donors)
    components, _ = linalg.compute_left_singular_pairs(demeaned)
    return components, demeaned


def _keep_leading(components: Array, count: Scalar) -> Array:
    """Return `components` with zeros after the first `count` columns; `count` may be traced."""
    is_leading = np.arange(components.shape[1], dtype=components.dtype) < count
    return components * is_leading.astype(components.dtype)[None]


def _estimate_factors(Y: Panel, masks: TreatmentMasks, count: Scalar) -> Array:
    components, _ = _compute_components(Y, masks)
    return _keep_leading(components, count)


def _project_on_factors(
    y: Series, Y: Panel, factors: Array, masks: TreatmentMasks
) -> tuple[Series, Scalar]:
    """Return a unit's counterfactual, and its leave-one-period-out sum of squared errors."""
    xp = get_namespace(y, Y, factors, masks)
    period_effects = Y @ make_equal_weights(masks.donors, Y)
    constant = xp.ones_like(y)[:, None] / len(y) ** 0.5
    basis = xp.concatenate([constant, factors], axis=1)
    training_basis = xp.where(masks.training[:, None], basis, 0)
    pseudoinverse = solve_least_squares(training_basis, xp.eye(len(y), dtype=y.dtype))
    path = period_effects + basis @ (pseudoinverse @ (y - period_effects))
    leverage = (basis * pseudoinverse.T).sum(axis=1)
    held_out_errors = (y - path) / xp.maximum(1 - leverage, 1e-6)
    return path, (xp.where(masks.training, held_out_errors, 0) ** 2).sum()


def _find_missing_cells(observed: CellMask, masks: TreatmentMasks) -> CellMask:
    return masks.periods[:, None] & masks.donors[None] & ~observed


def _fit_slopes(Y: Panel, X: Covariates, within_X: Covariates, common: Panel) -> AlternationState:
    slopes = estimate_pooled_slopes(Y - common, within_X)
    return AlternationState(slopes, Y - get_namespace(Y, X, common).tensordot(slopes, X, 1))


def _initialize_alternation(
    Y: Panel, X: Covariates, observed: CellMask, masks: TreatmentMasks, factor_count: Scalar
) -> tuple[AlternationProblem, AlternationState]:
    within_X = remove_two_way_effects(X, observed) if len(X) else X
    slopes, adjusted = _fit_slopes(Y, X, within_X, get_namespace(Y).zeros_like(Y))
    interpolated = interpolate_missing(adjusted, observed, masks.periods)
    missing = _find_missing_cells(observed, masks)
    adjusted = get_namespace(interpolated).where(missing, interpolated, adjusted)
    problem = AlternationProblem(Y, X, within_X, observed, masks, factor_count, interpolated)
    return problem, AlternationState(slopes, adjusted)


def _update_alternation(
    problem: AlternationProblem, state: AlternationState
) -> tuple[AlternationState, Scalar]:
    """Refit the factors and then the slopes, and return the largest change in a donor's cell."""
    xp = get_namespace(problem, state)
    missing = _find_missing_cells(problem.observed, problem.masks)
    components, demeaned = _compute_components(state.adjusted, problem.masks)
    common = _keep_leading(components, problem.factor_count) @ (components.T @ demeaned)
    slopes, adjusted = _fit_slopes(problem.Y, problem.X, problem.within_X, common)
    fitted = state.adjusted - demeaned + common
    # Without shrinkage to the interpolation, a donor with few outcomes can diverge.
    adjusted = xp.where(missing, (problem.interpolated + 9 * fitted) / 10, adjusted)
    change = abs(xp.where(problem.observed | missing, adjusted - state.adjusted, 0)).max()
    # In float32 the unit is larger, so that TOLERANCE units exceed rounding error.
    step_unit = max(1.0, 100 * float(np.finfo(problem.Y.dtype).eps) / TOLERANCE)
    return AlternationState(slopes, adjusted), change / step_unit


@final
class InteractiveFixedEffects(AbstractIterativeEstimator):
    """Two-way fixed effects plus latent factors: the generalised synthetic control.

    The model of the untreated outcomes is::

        y_it(0) = u_i + v_t + loadings_i'factors_t + slopes'covariates_it + error_it.

    The period effects, factors and slopes are estimated from the donors, and a treated unit's
    intercept and loadings from its pre-treatment periods. Its additional output is `factors`.

    Parameters
    ----------
    factors : int, optional
        The number of factors. By default, the number from 0 to 5 with the smallest
        leave-one-period-out error over the treated units' pre-treatment periods.
    max_steps : int, default 5000
        The maximum number of iterations for the slopes and the donors' missing outcomes.
        `vb.fit(..., init=fit)` continues a fit.

    References
    ----------
    Xu (2017). Generalized synthetic control method: causal inference with interactive fixed effects
    models. Political Analysis 25(1).

    Examples
    --------
    >>> import vbjax as vb
    >>> panel = vb.datasets.prop99()
    >>> method = vb.InteractiveFixedEffects(factors=2)
    >>> study = vb.counterfactual(
    ...     panel, "cigsale", "state", "year", treatment="treated", method=method
    ... )
    >>> round(study.att, 1)
    -0.4
    """

    factors: Array | None
    max_steps: int = eqx.field(static=True)

    dims: ClassVar[Mapping[str, tuple[str, ...]]] = {**COMMON_DIMS, "factors": ()}
    allows_missing_donors: ClassVar[bool] = True
    is_exchangeable: ClassVar[bool] = True
    default_max_steps: ClassVar[int] = MAX_STEPS
    tolerance: ClassVar[float] = TOLERANCE

    def __init__(self, factors: int | Array | None = None, *, max_steps: int = MAX_STEPS) -> None:
        require_count("max_steps", max_steps, 1_000_000)
        if factors is not None and not is_traced(factors):
            require_count("factors", factors, MAX_PERIODS, min_value=0)
        self.factors = as_array(factors, "factors")
        self.max_steps = max_steps

    def drop_dated_options(self) -> Self:
        return replace_static_fields(self, factors=None)

    def generate_checks(self, data: PanelData) -> Iterator[Check]:
        yield from super().generate_checks(data)
        if self.factors is not None:
            yield Check(
                self.factors > read_assignment(data).max_factors.astype(self.factors.dtype),
                "The model needs factors + 1 donors, and factors + 2 pre-treatment periods for "
                "every treated unit. Use fewer factors.",
            )

    def check_covariates(self, X: Covariates, untreated: CellMask, data: PanelData) -> Check:
        return check_covariate_rank(X, untreated & read_assignment(data).donors[None], "the donors")

    def initialize_iteration(self, data: PanelData) -> tuple[AlternationContext, AlternationState]:
        inputs = standardize_inputs(data)
        Y, X, assignment = inputs.untreated_Y, inputs.X, inputs.assignment
        estimator = self
        if self.factors is None:
            estimator, _, _ = self.estimate_slopes(Y, X, inputs.untreated, assignment)
        observed = inputs.untreated & assignment.donors[None]
        alternation, state = _initialize_alternation(
            Y, X, observed, assignment.first_cohort, estimator._get_factor_count()
        )
        return AlternationContext(estimator, inputs, alternation), state

    def update_state(
        self, problem: AlternationContext, state: AlternationState
    ) -> tuple[AlternationState, Scalar]:
        return _update_alternation(problem.alternation, state)

    def build_posterior(self, problem: AlternationContext, state: AlternationState) -> Posterior:
        estimator, inputs, _ = problem
        # With covariates, missing values are imputed at the final slopes, as in `prepare_panel`.
        impute_donors = estimator.impute_donors if len(inputs.X) else lambda *_: state.adjusted
        panel = build_standardized_panel(inputs, state.slopes, np.True_, impute_donors)
        return convert_to_posterior(panel, estimator.compute_forecast(panel))

    def estimate_slopes(
        self, Y: Panel, X: Covariates, untreated: CellMask, assignment: TreatmentAssignment
    ) -> tuple[Self, Slopes, Flag]:
        xp = get_namespace(self, Y, untreated)
        first_cohort, unit_masks = assignment.first_cohort, assignment.unit_masks
        observed = untreated & assignment.donors[None]

        def cross_validate(count: Scalar) -> tuple[Scalar, Slopes, Flag]:
            slopes, adjusted, converged = self._fit_donors(Y, X, observed, first_cohort, count)
            factors = _estimate_factors(adjusted, first_cohort, count)

            def compute_unit_error(masks: TreatmentMasks) -> Scalar:
                y = tree_take(adjusted.T, masks.unit)
                _, error = _project_on_factors(y, adjusted, factors, masks)
                return error

            errors = map_items(xp, compute_unit_error, unit_masks, Y.size)
            total_error = xp.where(unit_masks.evaluation.any(axis=1), errors, 0).sum()
            loss = total_error + TOLERANCE * count  # ties go to fewer factors
            is_infeasible = count > assignment.max_factors.astype(Y.dtype)
            return xp.where(is_infeasible, xp.inf, loss), slopes, converged

        all_counts = np.arange(MAX_SELECTED_FACTORS + 1, dtype=Y.dtype)
        counts = all_counts if self.factors is None else self.factors[None]
        losses, slopes, converged = map_items(xp, cross_validate, counts, Y.size)
        count, slopes, converged = tree_take((counts, slopes, converged), losses.argmin())
        return replace_static_fields(self, factors=count), slopes, converged

    def impute_donors(self, Y: Panel, observed: CellMask, masks: TreatmentMasks) -> Panel:
        no_covariates = Y[None][:0]
        count = self._get_factor_count()
        _, imputed, _ = self._fit_donors(Y, no_covariates, observed, masks, count)
        return imputed

    def estimate_unit(
        self, panel: StandardizedPanel, y: Series, masks: TreatmentMasks
    ) -> PointEstimate:
        factors = _estimate_factors(panel.Y, masks, self._get_factor_count())
        path, _ = _project_on_factors(y, panel.Y, factors, masks)
        return PointEstimate(path, make_equal_weights(masks.donors, y))

    def build_outputs(
        self, panel: StandardizedPanel, estimate: PointEstimate
    ) -> dict[str, Marginal]:
        return {"factors": Point(self._get_factor_count())}

    def _get_factor_count(self) -> Scalar:
        """Return `factors`, which the user or `estimate_slopes` has set."""
        assert self.factors is not None
        return self.factors

    def _fit_donors(
        self, Y: Panel, X: Covariates, observed: CellMask, masks: TreatmentMasks, count: Scalar
    ) -> tuple[Slopes, Panel, Flag]:
        """Return the slopes, the adjusted and imputed outcomes, and whether they converged."""
        xp = get_namespace(Y, X, observed, count)
        if is_eager(xp) and not len(X) and not _find_missing_cells(observed, masks).any():
            return estimate_pooled_slopes(Y, X), Y, np.True_
        problem, state = _initialize_alternation(Y, X, observed, masks, count)
        update = functools.partial(_update_alternation, problem)
        state, converged = self.iterate_auxiliary_fit(xp, update, state, TOLERANCE)
        return state.slopes, state.adjusted, converged
