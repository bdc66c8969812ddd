"""The ridge-augmented synthetic control."""

from collections.abc import Mapping
from typing import ClassVar, Self, final

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from vbjax.backend import linalg
from vbjax.backend.control_flow import map_items
from vbjax.backend.conversion import as_array
from vbjax.backend.indexing import find_indices, tree_take
from vbjax.backend.namespace import get_namespace, stop_gradient
from vbjax.causal.base import AbstractDirectEstimator
from vbjax.causal.estimators.base import WEIGHT_DIMS, AbstractPlaceboEstimator, PointEstimate
from vbjax.causal.masked_statistics import masked_mean
from vbjax.causal.nonnegative_least_squares import solve_simplex_weights
from vbjax.causal.standardization import StandardizedPanel
from vbjax.causal.treatment_assignment import TreatmentMasks
from vbjax.inference.model import replace_static_fields
from vbjax.posterior.marginals import Marginal, Point
from vbjax.typing import Array, Panel, Scalar, Series

# The candidates of the R package augsynth, as fractions of the largest squared singular value.
RELATIVE_PENALTIES = np.logspace(0, -8, 21)
# Cross-validation holds out at most this many periods, since each needs a synthetic control.
MAX_HELD_OUT_PERIODS = 100


def _center_donors(Y: Panel, masks: TreatmentMasks) -> Panel:
    """Return the donors' training outcomes minus their mean in each period, and zero elsewhere."""
    centered = Y - masked_mean(masks.donors, Y.T)[:, None]
    return get_namespace(Y, masks).where(masks.training[:, None] & masks.donors[None], centered, 0)


def _fit_synthetic_control(
    Y: Panel, y: Series, masks: TreatmentMasks, rows: Array
) -> tuple[Float[Array, " unit"], Series]:
    """Return the simplex weights that fit `y` in `rows`, and the residuals in training periods."""
    xp = get_namespace(Y, y, masks, rows)
    weights = solve_simplex_weights(xp.where(rows[:, None], Y - y[:, None], 0), masks.donors)
    return weights, xp.where(masks.training, y - Y @ weights, 0)


def _select_penalty(Y: Panel, y: Series, masks: TreatmentMasks) -> Scalar:
    """Return the largest penalty within one standard error of the best leave-one-out error."""
    xp = get_namespace(Y, y, masks)
    X = _center_donors(Y, masks)
    eps = np.finfo(Y.dtype).eps
    (largest,), _ = linalg.compute_leading_eigenpairs(X @ X.T, 1)
    # The choice among the candidates is locally constant, so it has no derivative.
    Y, y, X = stop_gradient((Y, y, X))
    eigenvalues, vectors = linalg.compute_eigenpairs(X @ X.T)
    penalties = (largest + eps) * np.maximum(RELATIVE_PENALTIES, 10 * eps).astype(Y.dtype)
    inverse_eigenvalues = 1 / (abs(eigenvalues)[:, None] + penalties[None])
    # As in augsynth, the last training period is never held out.
    later_count = masks.training.sum() - masks.training.cumsum()
    is_held_out = masks.training & (later_count > 0) & (later_count <= MAX_HELD_OUT_PERIODS)

    def compute_squared_errors(row: Array) -> Array:
        rows = masks.training & (xp.arange(len(y)) != row)
        _, residuals = _fit_synthetic_control(Y, y, masks, rows)
        # The ridge regression's leave-one-out identity: [K^-1 r]_t / [K^-1]_tt.
        loadings = tree_take(vectors, row)
        numerator = loadings * (residuals @ vectors) @ inverse_eigenvalues
        return (numerator / (loadings**2 @ inverse_eigenvalues)) ** 2

    held_out_rows = find_indices(is_held_out)
    errors = map_items(xp, compute_squared_errors, held_out_rows, Y.size + Y.shape[1] ** 2)
    mask = tree_take(is_held_out, held_out_rows)
    mse = masked_mean(mask, errors)
    variance = masked_mean(mask, (errors - mse[None]) ** 2)
    standard_error = xp.sqrt(variance / xp.maximum(mask.sum(dtype=Y.dtype) - 1, 1))
    return tree_take(penalties, (mse <= tree_take(mse + standard_error, mse.argmin())).argmax())


@final
class AugmentedSyntheticControl(AbstractPlaceboEstimator, AbstractDirectEstimator):
    """Synthetic control, plus a ridge regression that corrects its pre-treatment imbalance.

    With `w` the weights of `SyntheticControl`, `r` its pre-treatment residuals, and `X` the donors'
    pre-treatment outcomes, centred in each period::

        y_t(0) = (w + X'(X X' + penalty I)^-1 r)'x_t.

    The weights sum to one, and may be negative. Its additional outputs are `weights` (treated,
    unit) and `penalty`.

    Parameters
    ----------
    penalty : float, optional
        The ridge penalty, in the outcome's squared units. By default the largest one whose
        leave-one-period-out error is within a standard error of the smallest, for the mean of the
        units that are treated last.

    References
    ----------
    Ben-Michael, Feller and Rothstein (2021). The augmented synthetic control method. Journal of
    the American Statistical Association 116(536).

    Examples
    --------
    >>> import vbjax as vb
    >>> panel = vb.datasets.prop99()
    >>> method = vb.AugmentedSyntheticControl()
    >>> study = vb.counterfactual(
    ...     panel, "cigsale", "state", "year", treatment="treated", method=method
    ... )
    >>> round(study.att, 1)
    -16.0
    """

    penalty: Array | None

    dims: ClassVar[Mapping[str, tuple[str, ...]]] = {**WEIGHT_DIMS, "penalty": ()}
    is_exchangeable: ClassVar[bool] = True
    positive_options: ClassVar[tuple[str, ...]] = ("penalty",)

    def __init__(self, penalty: ArrayLike | None = None) -> None:
        self.penalty = as_array(penalty, "penalty")

    def tune_hyperparameters(self, panel: StandardizedPanel) -> Self:
        if self.penalty is not None:
            return self
        xp, assignment = get_namespace(panel), panel.assignment
        masks = tree_take(assignment.cohort_masks, assignment.cohort_index.max())
        is_observed = panel.untreated & masks.cohort[None] & masks.pre_treatment[:, None]
        counts = is_observed.sum(axis=1, dtype=panel.Y.dtype)
        y = xp.where(is_observed, panel.Y, 0).sum(axis=1) / xp.maximum(counts, 1)
        # The mean's composition changes where a unit is missing, so the fullest periods are used.
        masks = masks._replace(training=counts >= xp.sort(counts)[-self.min_pre_periods])
        penalty = _select_penalty(panel.Y, y, masks)
        return replace_static_fields(self, penalty=panel.scale**2 * penalty)

    def estimate_unit(
        self, panel: StandardizedPanel, y: Series, masks: TreatmentMasks
    ) -> PointEstimate:
        assert self.penalty is not None
        xp = get_namespace(self, panel, masks)
        weights, residuals = _fit_synthetic_control(panel.Y, y, masks, masks.training)
        X = _center_donors(panel.Y, masks)
        gram = X @ X.T + self.penalty / panel.scale**2 * xp.eye(len(X), dtype=X.dtype)
        weights = weights + linalg.solve(gram, residuals[:, None])[:, 0] @ X
        return PointEstimate(panel.Y @ weights, weights)

    def build_outputs(
        self, panel: StandardizedPanel, estimate: PointEstimate
    ) -> dict[str, Marginal]:
        assert self.penalty is not None
        return super().build_outputs(panel, estimate) | {"penalty": Point(self.penalty)}
