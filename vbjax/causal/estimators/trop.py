"""The triply robust panel estimator, and the cross-validation of its penalties."""

from collections.abc import Iterator, Mapping
from typing import ClassVar, NamedTuple, Self, final

import equinox as eqx
import numpy as np
from numpy.typing import ArrayLike

from vbjax.backend.control_flow import map_items, scan
from vbjax.backend.conversion import as_array
from vbjax.backend.indexing import tree_take
from vbjax.backend.namespace import get_namespace
from vbjax.causal.estimators.base import WEIGHT_DIMS, PointEstimate
from vbjax.causal.estimators.iterative import AbstractIterativeEstimator
from vbjax.causal.estimators.nuclear_norm import MomentumState
from vbjax.causal.estimators.weighted_completion import (
    Penalties,
    WeightedProblem,
    compute_distances,
    compute_shares,
    predict_by_double_difference,
)
from vbjax.causal.forecast import convert_to_posterior
from vbjax.causal.inference import placebo
from vbjax.causal.masked_statistics import make_equal_weights, masked_mean
from vbjax.causal.standardization import StandardizedPanel
from vbjax.causal.treatment_assignment import TreatmentMasks
from vbjax.data import PanelData
from vbjax.inference.model import replace_static_fields
from vbjax.posterior.marginals import Marginal, Point
from vbjax.posterior.outputs import Posterior
from vbjax.typing import Array, Flag, Panel, Scalar, Series
from vbjax.validation import Check, check_positive, require_count, require_shape

PENALTY_NAMES = ("lambda_unit", "lambda_time", "lambda_nn")
MAX_STEPS = 20_000
# On the step norm, relative to the singular-value threshold: for the treated units' estimate, for
# placebos, and for cross-validation.
TOLERANCE = 1e-6
PLACEBO_TOLERANCE = 3e-3
VALIDATION_TOLERANCE = 3e-2
# Steep weights can take thousands of steps to meet those two, in cells that have almost no weight.
PLACEBO_MAX_STEPS = 300
VALIDATION_MAX_STEPS = 60
# The candidates: `lambda_unit` times the standard deviation of the outcome; `lambda_time`; the
# multiples of the best two of those that are tried with a low-rank matrix; and `lambda_nn` over the
# placebos' largest penalty at which that matrix is not zero.
UNIT_RATES = np.append(0, 2.0 ** np.arange(-1, 6))
TIME_RATES = np.append(0, 2.0 ** np.arange(-7, 2))
RATE_MULTIPLES = np.array([1, 0.25, 0])
RELATIVE_PENALTIES = np.array([10, 0.3, 0.1, 0.03, 0.01])
# The placebo donors that select `lambda_nn`. All of `max_placebos` select the decay rates.
VALIDATION_PLACEBO_COUNT = 10


class TROPContext(NamedTuple):
    """The inputs that stay fixed under the driver. `estimator` has its penalties set."""

    estimator: "TROP"
    panel: StandardizedPanel
    cohort_problems: WeightedProblem


def _select_placebos(
    panel: StandardizedPanel, masks: TreatmentMasks, max_count: int
) -> tuple[Array, Array]:
    """Return placebo units and their weights. A single donor is its own placebo, with no weight."""
    eligible = placebo.find_eligible_donors(panel.untreated, masks)
    units, mask = placebo.select_placebos(panel.Y, masks, eligible, max_count)
    return units, make_equal_weights(mask, panel.Y)


def _make_placebo(masks: TreatmentMasks, unit: Array) -> TreatmentMasks:
    task = masks.make_placebo(unit)
    return task._replace(donors=task.donors | (task.cohort & ~task.donors.any()))


@final
class TROP(AbstractIterativeEstimator):
    """The triply robust panel estimator: unit weights, time weights and a low-rank matrix `L`.

    For the units with one adoption date, it minimises over their untreated cells and the donors'::

        sum of exp(-lambda_unit d_i - lambda_time d_t) (y_it - u_i - v_t - L_it)^2
            + lambda_nn * nuclear_norm(L),

    where `d_i` is a unit's root mean squared pre-treatment distance from the treated units' mean,
    and `d_t` the periods to the middle of the treatment. Cross-validation on placebo donors selects
    each penalty that is not given. Its additional outputs are the three penalties, and the unit
    `weights` (treated, unit).

    Parameters
    ----------
    lambda_unit : float, optional
        The decay rate of the unit weights, per unit of the outcome; at least 0.
    lambda_time : float, optional
        The decay rate of the time weights, per period; at least 0.
    lambda_nn : float, optional
        The nuclear-norm penalty, in the outcome's units; above 0. Infinity omits `L`.
    max_steps : int, default 20000
        The maximum number of proximal gradient steps. `vb.fit(..., init=fit)` continues a fit.

    References
    ----------
    Athey, Imbens, Qu and Viviano (2026). Triply robust panel estimators. arXiv:2508.21536.

    Examples
    --------
    >>> import vbjax as vb
    >>> panel = vb.datasets.prop99()
    >>> method = vb.TROP(lambda_unit=0.02, lambda_time=0.1, lambda_nn=20)
    >>> study = vb.counterfactual(
    ...     panel, "cigsale", "state", "year", treatment="treated", method=method
    ... )
    >>> round(study.att, 1)
    -22.6
    """

    lambda_unit: Array | None
    lambda_time: Array | None
    lambda_nn: Array | None
    max_steps: int = eqx.field(static=True)

    dims: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **WEIGHT_DIMS,
        **dict.fromkeys(PENALTY_NAMES, ()),
    }
    min_pre_periods: ClassVar[int] = 1
    needs_complete_history: ClassVar[bool] = True
    max_placebos: ClassVar[int] = 50
    default_max_steps: ClassVar[int] = MAX_STEPS
    tolerance: ClassVar[float] = TOLERANCE

    def __init__(
        self,
        lambda_unit: ArrayLike | None = None,
        lambda_time: ArrayLike | None = None,
        lambda_nn: ArrayLike | None = None,
        *,
        max_steps: int = MAX_STEPS,
    ) -> None:
        require_count("max_steps", max_steps, 1_000_000)
        self.lambda_unit = as_array(lambda_unit, "lambda_unit")
        self.lambda_time = as_array(lambda_time, "lambda_time")
        self.lambda_nn = as_array(lambda_nn, "lambda_nn")
        self.max_steps = max_steps

    def generate_checks(self, data: PanelData) -> Iterator[Check]:
        yield from super().generate_checks(data)
        for name in PENALTY_NAMES:
            if (value := getattr(self, name)) is not None:
                require_shape(name, value, ())
                if name == "lambda_nn":
                    yield Check(~(value > 0), "lambda_nn must be above 0, or infinite.")
                else:
                    yield check_positive(name, value, allow_zero=True)

    def tune_hyperparameters(self, panel: StandardizedPanel) -> Self:
        if all(getattr(self, name) is not None for name in PENALTY_NAMES):
            return self
        cohorts = panel.assignment.cohort_masks
        masks = tree_take(cohorts, cohorts.cohort.sum(axis=1).argmax())
        unit, time, nuclear_norm = self._select_penalties(panel, masks)
        return replace_static_fields(
            self,
            lambda_unit=unit / panel.scale,
            lambda_time=time,
            lambda_nn=nuclear_norm * panel.scale,
        )

    def estimate_unit(
        self, panel: StandardizedPanel, y: Series, masks: TreatmentMasks
    ) -> PointEstimate:
        penalties = self._standardize_penalties(panel)
        problem = WeightedProblem.from_masks(panel.Y, masks, penalties)
        start = get_namespace(problem).zeros_like(panel.Y)
        low_rank, converged = self._solve(
            problem, penalties.nuclear_norm, start, PLACEBO_TOLERANCE, PLACEBO_MAX_STEPS
        )
        path = tree_take(problem.predict_outcomes(low_rank).T, masks.unit)
        return PointEstimate(path, problem.donor_shares, converged=converged)

    def initialize_iteration(self, data: PanelData) -> tuple[TROPContext, MomentumState]:
        estimator, panel = self.prepare_panel(data)
        xp, penalties = get_namespace(self, panel), estimator._standardize_penalties(panel)

        def initialize_cohort(masks: TreatmentMasks) -> tuple[WeightedProblem, MomentumState]:
            problem = WeightedProblem.from_masks(panel.Y, masks, penalties)
            return problem, MomentumState.from_fit(xp.zeros_like(panel.Y))

        cohorts = panel.assignment.cohort_masks
        problems, states = map_items(xp, initialize_cohort, cohorts, panel.Y.size)
        return TROPContext(estimator, panel, problems), states

    def update_state(
        self, problem: TROPContext, state: MomentumState
    ) -> tuple[MomentumState, Scalar]:
        penalty = problem.estimator._standardize_penalties(problem.panel).nuclear_norm
        state, step_norms = map_items(
            get_namespace(problem, state),
            lambda cohort: cohort[0].update_state(cohort[1], penalty, TOLERANCE),
            (problem.cohort_problems, state),
            problem.panel.elements_per_fit,
        )
        return state, step_norms.max()

    def build_posterior(self, problem: TROPContext, state: MomentumState) -> Posterior:
        estimator, panel, problems = problem
        predictions = map_items(
            get_namespace(problem, state),
            lambda cohort: cohort[0].predict_outcomes(cohort[1]).T,
            (problems, state.fitted),
            panel.Y.size,
        )
        cohort_index, units = panel.assignment.cohort_index, panel.assignment.unit_masks.unit
        estimate = PointEstimate(
            tree_take(predictions, (cohort_index, units)),
            tree_take(problems.donor_shares, cohort_index),
        )
        return convert_to_posterior(panel, estimator.build_forecast(panel, estimate))

    def build_outputs(
        self, panel: StandardizedPanel, estimate: PointEstimate
    ) -> dict[str, Marginal]:
        xp, largest = get_namespace(self, panel), np.finfo(panel.Y.dtype).max
        penalties = {
            name: Point(xp.minimum(getattr(self, name), largest)) for name in PENALTY_NAMES
        }
        return super().build_outputs(panel, estimate) | penalties

    def _standardize_penalties(self, panel: StandardizedPanel) -> Penalties:
        unit, time, nuclear_norm = (getattr(self, name) for name in PENALTY_NAMES)
        return Penalties(unit * panel.scale, time, nuclear_norm / panel.scale)

    def _solve(
        self,
        problem: WeightedProblem,
        penalty: Scalar,
        start: Panel,
        tolerance: float,
        max_steps: int,
    ) -> tuple[Panel, Flag]:
        """Return the low-rank matrix at a standardised `penalty`, and whether it converged."""
        state, converged = self.iterate_auxiliary_fit(
            get_namespace(problem, penalty, start),
            lambda state: problem.update_state(state, penalty, tolerance),
            MomentumState.from_fit(start),
            tolerance,
            max_steps,
        )
        return state.fitted, converged

    def _select_decay_rates(
        self, panel: StandardizedPanel, masks: TreatmentMasks
    ) -> tuple[Scalar, Scalar]:
        """Return the rates with the smallest placebo error if there is no low-rank matrix."""
        xp, Y = get_namespace(self, panel), panel.Y
        unit_rates, time_rates = (xp.asarray(rates, Y.dtype) for rates in (UNIT_RATES, TIME_RATES))
        if self.lambda_unit is not None:
            unit_rates = panel.scale * self.lambda_unit[None]
        if self.lambda_time is not None:
            time_rates = self.lambda_time[None]

        def compute_errors(unit: Array) -> Array:
            task = _make_placebo(masks, unit)
            unit_distances, time_distances = compute_distances(Y, task)
            synthetic = compute_shares(unit_distances, unit_rates, task.donors) @ Y.T
            time_shares = compute_shares(time_distances, time_rates, task.training)
            y = panel.get_series(task)[None, None]
            errors = y - predict_by_double_difference(synthetic[:, None], y, time_shares[None])
            return (errors**2 @ make_equal_weights(task.exposure, Y)).ravel()

        units, weights = _select_placebos(panel, masks, self.max_placebos)
        best = (weights @ map_items(xp, compute_errors, units, Y.size)).argmin()
        unit_index, time_index = divmod(best, len(time_rates))
        return tree_take(unit_rates, unit_index), tree_take(time_rates, time_index)

    def _select_penalties(self, panel: StandardizedPanel, masks: TreatmentMasks) -> Penalties:
        """Search the path of `lambda_nn`, at the best decay rates and at flatter ones."""
        xp, Y = get_namespace(self, panel), panel.Y
        unit_rate, time_rate = self._select_decay_rates(panel, masks)
        units, weights = _select_placebos(panel, masks, VALIDATION_PLACEBO_COUNT)

        def evaluate_rates(multiple: Scalar) -> tuple[Penalties, Scalar]:
            rates = Penalties(
                unit_rate * (multiple if self.lambda_unit is None else 1),
                time_rate * (multiple if self.lambda_time is None else 1),
                multiple,
            )
            problems = map_items(
                xp,
                lambda unit: WeightedProblem.from_masks(Y, _make_placebo(masks, unit), rates),
                units,
                Y.size,
            )
            if self.lambda_nn is None:
                max_penalties = map_items(xp, WeightedProblem.compute_max_penalty, problems, Y.size)
                penalties = weights @ max_penalties + np.finfo(Y.dtype).tiny
                penalties = penalties * RELATIVE_PENALTIES.astype(Y.dtype)
            else:
                penalties = self.lambda_nn[None] / panel.scale

            def compute_errors(task: tuple[WeightedProblem, Array]) -> Array:
                problem, unit = task

                def evaluate_penalty(start: Panel, penalty: Scalar) -> tuple[Panel, Scalar]:
                    low_rank, _ = self._solve(
                        problem, penalty, start, VALIDATION_TOLERANCE, VALIDATION_MAX_STEPS
                    )
                    errors = tree_take((Y - problem.predict_outcomes(low_rank)).T, unit)
                    return low_rank, masked_mean(masks.exposure, errors**2)

                return scan(xp, evaluate_penalty, xp.zeros_like(Y), penalties)[1]

            mse = weights @ map_items(xp, compute_errors, (problems, units), panel.elements_per_fit)
            return rates._replace(nuclear_norm=tree_take(penalties, mse.argmin())), mse.min()

        multiples = RATE_MULTIPLES.astype(Y.dtype)
        candidates, mse = scan(
            xp, lambda _, multiple: (None, evaluate_rates(multiple)), None, multiples
        )[1]
        return tree_take(candidates, mse.argmin())
