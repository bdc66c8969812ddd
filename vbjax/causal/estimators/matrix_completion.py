"""Matrix completion with a nuclear-norm penalty, by accelerated proximal gradient descent."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Self, final

import equinox as eqx
import numpy as np
from numpy.typing import ArrayLike

from vbjax.backend import linalg
from vbjax.backend.control_flow import map_items, scan
from vbjax.backend.conversion import as_array
from vbjax.backend.indexing import tree_take
from vbjax.backend.namespace import get_namespace
from vbjax.causal.base import COMMON_DIMS
from vbjax.causal.estimators.base import PointEstimate
from vbjax.causal.estimators.iterative import AbstractIterativeEstimator
from vbjax.causal.estimators.nuclear_norm import (
    MomentumState,
    compute_step_unit,
    shrink_singular_values,
)
from vbjax.causal.fixed_effects import demean_two_way
from vbjax.causal.forecast import convert_to_posterior
from vbjax.causal.inference.placebo import sort_units_by_level
from vbjax.causal.masked_statistics import make_equal_weights
from vbjax.causal.standardization import StandardizedPanel
from vbjax.causal.treatment_assignment import CellMask, TreatmentMasks
from vbjax.data import PanelData
from vbjax.inference.model import replace_static_fields
from vbjax.posterior.marginals import Marginal, Point
from vbjax.posterior.outputs import Posterior
from vbjax.typing import Array, Flag, Panel, PeriodMask, Scalar, Series, UnitMask
from vbjax.validation import require_count

FOLD_COUNT = 3
MAX_STEPS = 20_000
# Fractions of the smallest penalty at which the low-rank component is zero.
RELATIVE_PENALTIES = np.logspace(0, -3, 10)
# Tolerances on the step norm, relative to the singular-value threshold: for the treated units'
# estimate, and for cross-validation, placebos and refits.
TOLERANCE = 1e-7
AUXILIARY_TOLERANCE = 1e-3


def _approximate_fixed_effects(Y: Panel, observed: CellMask) -> Panel:
    """Return starting values: five backfitting passes of two-way fixed effects."""
    xp = get_namespace(Y, observed)
    indicator = observed.astype(Y.dtype)
    fitted = xp.zeros_like(Y)
    for axis in (0, 1, 0, 1, 0):
        counts = xp.maximum(indicator.sum(axis=axis, keepdims=True), 1)
        fitted = fitted + (indicator * (Y - fitted)).sum(axis=axis, keepdims=True) / counts
    return fitted


class CompletionProblem(NamedTuple):
    """The cells to fit, the threshold on singular values, and the unit of the step norm."""

    Y: Panel
    observed: CellMask
    periods: PeriodMask
    units: UnitMask
    threshold: Scalar
    step_unit: Scalar

    @classmethod
    def from_penalty(
        cls, Y: Panel, observed: CellMask, penalty: Scalar, tolerance: float
    ) -> "CompletionProblem":
        """Return the problem for a standardised `penalty`."""
        threshold = penalty * observed.sum(dtype=Y.dtype) / 2
        step_unit = compute_step_unit(threshold, tolerance)
        return cls(Y, observed, observed.any(axis=1), observed.any(axis=0), threshold, step_unit)

    def initialize_state(self, initial_fit: Panel) -> MomentumState:
        """Return the state at `initial_fit`, with no momentum."""
        xp = get_namespace(self, initial_fit)
        fitted = xp.where(self.periods[:, None] & self.units[None], initial_fit, 0)
        return MomentumState.from_fit(fitted)

    def update_state(self, state: MomentumState) -> tuple[MomentumState, Scalar]:
        """Take a proximal gradient step, and return its norm over the imputed cells."""
        xp = get_namespace(self, state)
        completed = xp.where(self.observed, self.Y, state.extrapolated)
        demeaned = demean_two_way(completed, self.periods, self.units)
        low_rank = shrink_singular_values(demeaned, self.threshold)
        block = self.periods[:, None] & self.units[None]
        fitted = xp.where(block, completed - demeaned + low_rank, 0)

        step = xp.where(self.observed, 0, fitted - state.extrapolated)
        return state.advance(fitted, step), xp.sqrt((step**2).sum()) / self.step_unit


class CompletionContext(NamedTuple):
    """The inputs that stay fixed under the driver. `estimator` has its penalty set."""

    estimator: "MatrixCompletion"
    panel: StandardizedPanel
    completion: CompletionProblem


def _select_treated_paths(
    panel: StandardizedPanel, fitted: Panel, converged: Flag
) -> PointEstimate:
    xp = get_namespace(panel, fitted)
    unit_masks = panel.assignment.unit_masks
    equal_weights = make_equal_weights(panel.assignment.donors, fitted)
    weights = xp.broadcast_to(equal_weights, unit_masks.donors.shape)
    return PointEstimate(tree_take(fitted.T, unit_masks.unit), weights, converged=converged)


@final
class MatrixCompletion(AbstractIterativeEstimator):
    """Two-way fixed effects plus a low-rank matrix `L`, fitted to all untreated cells.

    The estimator minimises::

        mean over untreated cells of (y_it - L_it - u_i - v_t)^2  +  penalty * nuclear_norm(L).

    Its additional output is `penalty`.

    Parameters
    ----------
    penalty : float, optional
        The nuclear-norm penalty, in the outcome's units. By default three-fold cross-validation
        selects it, holding out the donors' post-treatment periods.
    max_steps : int, default 20000
        The maximum number of proximal gradient steps. `vb.fit(..., init=fit)` continues a fit.

    References
    ----------
    Athey, Bayati, Doudchenko, Imbens and Khosravi (2021). Matrix completion methods for causal
    panel data models. Journal of the American Statistical Association 116(536).

    Examples
    --------
    >>> import vbjax as vb
    >>> panel = vb.datasets.prop99()
    >>> method = vb.MatrixCompletion(penalty=0.1)
    >>> study = vb.counterfactual(
    ...     panel, "cigsale", "state", "year", treatment="treated", method=method
    ... )
    >>> round(study.att, 1)
    -20.6
    """

    penalty: Array | None
    max_steps: int = eqx.field(static=True)

    dims: ClassVar[Mapping[str, tuple[str, ...]]] = {**COMMON_DIMS, "penalty": ()}
    allows_missing_donors: ClassVar[bool] = True
    max_placebos: ClassVar[int] = 50
    is_exchangeable: ClassVar[bool] = True
    positive_options: ClassVar[tuple[str, ...]] = ("penalty",)
    default_max_steps: ClassVar[int] = MAX_STEPS
    tolerance: ClassVar[float] = TOLERANCE

    def __init__(self, penalty: ArrayLike | None = None, *, max_steps: int = MAX_STEPS) -> None:
        require_count("max_steps", max_steps, 1_000_000)
        self.penalty = as_array(penalty, "penalty")
        self.max_steps = max_steps

    def tune_hyperparameters(self, panel: StandardizedPanel) -> Self:
        if self.penalty is not None:
            return self
        xp = get_namespace(panel)
        Y, untreated = panel.Y, panel.untreated
        donors = panel.assignment.donors
        first_cohort = panel.assignment.first_cohort
        residuals = xp.where(untreated, Y - _approximate_fixed_effects(Y, untreated), 0)
        _, singular_values = linalg.compute_left_singular_pairs(residuals)
        max_penalty = 2 * xp.maximum(singular_values[0], 1e-6) / untreated.sum(dtype=Y.dtype)
        penalties = max_penalty * RELATIVE_PENALTIES.astype(Y.dtype)
        unit_fold = xp.argsort(sort_units_by_level(Y, first_cohort, donors)) % FOLD_COUNT

        def compute_fold_errors(fold: Array) -> Array:
            held_out = first_cohort.post_treatment[:, None] & (donors & (unit_fold == fold))[None]
            observed = untreated & ~held_out

            def evaluate_penalty(warm_start: Panel, penalty: Scalar) -> tuple[Panel, Scalar]:
                fitted, _ = self._solve(Y, observed, penalty, warm_start, AUXILIARY_TOLERANCE)
                return fitted, (xp.where(held_out & untreated, Y - fitted, 0) ** 2).sum()

            initial_fit = _approximate_fixed_effects(Y, observed)
            _, squared_errors = scan(xp, evaluate_penalty, initial_fit, penalties)
            return squared_errors

        errors = map_items(xp, compute_fold_errors, np.arange(FOLD_COUNT), Y.size).sum(axis=0)
        penalty = panel.scale * tree_take(penalties, errors.argmin())
        return replace_static_fields(self, penalty=penalty)

    def estimate_unit(
        self, panel: StandardizedPanel, y: Series, masks: TreatmentMasks
    ) -> PointEstimate:
        xp = get_namespace(self, panel, masks)
        is_unit = masks.unit_indicator[None]
        observed = xp.where(is_unit, masks.training[:, None], panel.untreated & masks.donors[None])
        Y = xp.where(is_unit, y[:, None], panel.Y)
        fitted, converged = self._complete_matrix(panel, Y, observed, AUXILIARY_TOLERANCE)
        weights = make_equal_weights(masks.donors, y)
        return PointEstimate(tree_take(fitted.T, masks.unit), weights, converged=converged)

    def estimate_treated_units(self, panel: StandardizedPanel) -> PointEstimate:
        fitted, converged = self._complete_matrix(panel, panel.Y, panel.untreated, TOLERANCE)
        return _select_treated_paths(panel, fitted, converged)

    def initialize_iteration(self, data: PanelData) -> tuple[CompletionContext, MomentumState]:
        estimator, panel = self.prepare_panel(data)
        penalty = estimator._standardize_penalty(panel)
        completion = CompletionProblem.from_penalty(panel.Y, panel.untreated, penalty, TOLERANCE)
        state = completion.initialize_state(_approximate_fixed_effects(panel.Y, panel.untreated))
        return CompletionContext(estimator, panel, completion), state

    def update_state(
        self, problem: CompletionContext, state: MomentumState
    ) -> tuple[MomentumState, Scalar]:
        return problem.completion.update_state(state)

    def build_posterior(self, problem: CompletionContext, state: MomentumState) -> Posterior:
        panel = problem.panel
        estimate = _select_treated_paths(panel, state.fitted, np.True_)
        return convert_to_posterior(panel, problem.estimator.build_forecast(panel, estimate))

    def build_outputs(
        self, panel: StandardizedPanel, estimate: PointEstimate
    ) -> dict[str, Marginal]:
        assert self.penalty is not None
        return {"penalty": Point(self.penalty)}

    def _standardize_penalty(self, panel: StandardizedPanel) -> Scalar:
        assert self.penalty is not None
        return self.penalty / panel.scale

    def _complete_matrix(
        self, panel: StandardizedPanel, Y: Panel, observed: CellMask, tolerance: float
    ) -> tuple[Panel, Flag]:
        """Run `_solve` at this estimator's penalty, from the fixed-effects fit."""
        initial_fit = _approximate_fixed_effects(Y, observed)
        return self._solve(Y, observed, self._standardize_penalty(panel), initial_fit, tolerance)

    def _solve(
        self, Y: Panel, observed: CellMask, penalty: Scalar, initial_fit: Panel, tolerance: float
    ) -> tuple[Panel, Flag]:
        """Return the fitted values at a standardised `penalty`, and whether they converged."""
        problem = CompletionProblem.from_penalty(Y, observed, penalty, tolerance)
        state = problem.initialize_state(initial_fit)
        state, converged = self.iterate_auxiliary_fit(
            get_namespace(problem), problem.update_state, state, tolerance
        )
        return state.fitted, converged
