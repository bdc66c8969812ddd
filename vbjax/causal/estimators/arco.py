"""The artificial counterfactual (ArCo): a lasso regression on the donors."""

from collections.abc import Mapping
from typing import ClassVar, Self, cast, final

import equinox as eqx
import numpy as np
from numpy.typing import ArrayLike

from vbjax.backend.control_flow import map_items
from vbjax.backend.conversion import as_array
from vbjax.backend.indexing import tree_take
from vbjax.backend.namespace import get_namespace
from vbjax.causal.base import AbstractDirectEstimator
from vbjax.causal.estimators.base import (
    INTERVALS,
    WEIGHT_DIMS,
    AbstractPlaceboEstimator,
    PointEstimate,
)
from vbjax.causal.forecast import Forecast
from vbjax.causal.masked_statistics import masked_mean
from vbjax.causal.nonnegative_least_squares import solve_lasso
from vbjax.causal.standardization import StandardizedPanel
from vbjax.causal.treatment_assignment import TreatmentMasks
from vbjax.inference.model import replace_static_fields
from vbjax.posterior.marginals import Estimate, Marginal, Point
from vbjax.typing import Array, PeriodMask, Scalar, Series
from vbjax.validation import require_choice

# The regularisation path follows glmnet. It ends at a larger penalty if the design is wide (fewer
# periods than donors), and it stops early once the fit reaches MAX_R_SQUARED.
PATH_LENGTH = 100
MIN_PENALTY_TALL = 1e-4
MIN_PENALTY_WIDE = 1e-2
MAX_R_SQUARED = 0.999
# The published test is normal, which a Student t with this many degrees of freedom equals.
NORMAL_DF = 1e6


def _fit_lasso(Y: Array, y: Series, masks: TreatmentMasks, penalty: Scalar) -> tuple[Series, Array]:
    """Return the fitted path and the slopes of a lasso on the standardised donors."""
    xp = get_namespace(Y, y, masks, penalty)
    X = masks.demean_columns(Y)
    squared_norms = (X**2).sum(axis=0)
    has_variance = squared_norms > np.finfo(y.dtype).eps
    norms = xp.sqrt(xp.where(has_variance, squared_norms, 1))
    X = xp.where(has_variance[None], X / norms[None], 0)
    demeaned_y = masks.demean_columns(y[:, None])[:, 0]
    slopes = solve_lasso(X, demeaned_y, masks.donors, penalty) / norms
    slopes = xp.where(has_variance, slopes, 0)
    prediction = Y @ slopes
    return prediction + masks.compute_training_mean(y - prediction), slopes


def _compute_bic_path(panel: StandardizedPanel, masks: TreatmentMasks, penalties: Array) -> Array:
    """Return one unit's BIC at each penalty, and infinity after the path has stopped."""
    xp = get_namespace(panel, masks)
    Y = panel.Y
    y = panel.get_series(masks)
    eps = np.finfo(Y.dtype).eps
    period_count = masks.training.sum(dtype=Y.dtype)

    def evaluate_penalty(penalty: Scalar) -> tuple[Scalar, Scalar]:
        path, slopes = _fit_lasso(Y, y, masks, penalty)
        selected_count = (abs(slopes) > eps**0.4).sum(dtype=Y.dtype)
        return masks.compute_training_mean((y - path) ** 2) + eps, selected_count

    mse, selected_count = map_items(xp, evaluate_penalty, penalties, 4 * Y.shape[1] ** 2)
    is_saturated = mse < (1 - MAX_R_SQUARED) * mse[0]
    bic = period_count * xp.log(mse) + (1 + selected_count) * xp.log(period_count)
    return xp.where(is_saturated & (is_saturated.cumsum() > 1), xp.inf, bic)


def _compute_sample_variance(values: Series, periods: PeriodMask) -> tuple[Scalar, Scalar]:
    """Return the sample variance of `values` over `periods`, and the number of those periods."""
    count = periods.sum(dtype=values.dtype)
    sum_of_squares = count * masked_mean(periods, (values - masked_mean(periods, values)) ** 2)
    return sum_of_squares / get_namespace(values, periods).maximum(count - 1, 1), count


def _estimate_delta(effects: Series, masks: TreatmentMasks) -> tuple[Scalar, Scalar]:
    """Return a unit's average effect, and its variance if the residuals are independent."""
    xp = get_namespace(effects, masks)
    pre_variance, pre_count = _compute_sample_variance(effects, masks.training)
    post_variance, post_count = _compute_sample_variance(effects, masks.evaluation)
    post_term = post_variance / xp.maximum(post_count - 1, 1)
    post_term = xp.where(post_count > 1, post_term, pre_variance)
    return masked_mean(masks.evaluation, effects), pre_variance / pre_count + post_term


@final
class ArCo(AbstractPlaceboEstimator, AbstractDirectEstimator):
    """The artificial counterfactual: a lasso regression on the standardised donors.

    With `x_t` the donors' outcomes, and `a` and `b` fitted to the pre-treatment periods::

        y_t(0) = a + b'x_t.

    Its additional outputs are `weights`, `penalty` and `delta`: each treated unit's average effect
    with the variance of the R package ArCo. That variance assumes serially independent residuals
    and is far too small on real panels.

    Parameters
    ----------
    penalty : float, optional
        The lasso penalty, as a fraction of the smallest one that selects no donor. By default BIC
        selects it.
    intervals : {"calibrated", "published"}, default "calibrated"
        "calibrated" intervals come from placebos, and "published" ones from that variance.

    References
    ----------
    Carvalho, Masini and Medeiros (2018). ArCo: an artificial counterfactual approach for
    high-dimensional panel time-series data. Journal of Econometrics 207, 352-380.

    Examples
    --------
    >>> import vbjax as vb
    >>> panel = vb.datasets.prop99()
    >>> study = vb.counterfactual(
    ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.ArCo(penalty=0.1)
    ... )
    >>> round(study.att, 1)
    -19.3
    """

    penalty: Array | None
    intervals: str = eqx.field(static=True)

    dims: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **WEIGHT_DIMS,
        "penalty": (),
        "delta": ("treated",),
    }
    is_exchangeable: ClassVar[bool] = True
    positive_options: ClassVar[tuple[str, ...]] = ("penalty",)

    def __init__(self, penalty: ArrayLike | None = None, *, intervals: str = "calibrated") -> None:
        require_choice("intervals", intervals, INTERVALS)
        self.intervals = intervals
        self.penalty = as_array(penalty, "penalty")

    def tune_hyperparameters(self, panel: StandardizedPanel) -> Self:
        if self.penalty is not None:
            return self
        xp = get_namespace(panel)
        Y = panel.Y
        unit_masks = panel.assignment.unit_masks
        first_cohort = panel.assignment.first_cohort
        is_wide = first_cohort.training.sum() < first_cohort.donors.sum()
        min_penalty = xp.where(is_wide, MIN_PENALTY_WIDE, MIN_PENALTY_TALL).astype(Y.dtype)
        penalties = min_penalty ** np.linspace(0, 1, PATH_LENGTH, dtype=Y.dtype)
        bic = map_items(
            xp,
            lambda masks: _compute_bic_path(panel, masks, penalties),
            unit_masks,
            PATH_LENGTH * 4 * Y.shape[1] ** 2,
        )
        total_bic = xp.where(unit_masks.evaluation.any(axis=1)[:, None], bic, 0).sum(axis=0)
        return replace_static_fields(self, penalty=tree_take(penalties, total_bic.argmin()))

    def estimate_unit(
        self, panel: StandardizedPanel, y: Series, masks: TreatmentMasks
    ) -> PointEstimate:
        assert self.penalty is not None
        return PointEstimate(*_fit_lasso(panel.Y, y, masks, self.penalty))

    def build_forecast(self, panel: StandardizedPanel, estimate: PointEstimate) -> Forecast:
        if self.intervals != "published":
            return super().build_forecast(panel, estimate)
        xp, dtype = get_namespace(panel, estimate), panel.Y.dtype
        outputs = self.build_outputs(panel, estimate)
        # The periods' errors are independent, and their average has the published variance.
        period_counts = xp.maximum(panel.assignment.unit_masks.evaluation.sum(1, dtype=dtype), 1)
        sd = cast(Estimate, outputs["delta"]).sd * xp.sqrt(period_counts) / panel.scale
        return Forecast(
            mean=estimate.path,
            errors=sd[:, None, None] * xp.eye(len(panel.Y), dtype=dtype)[None],
            df=xp.asarray(NORMAL_DF, dtype),
            weights=estimate.weights,
            placebo_count=xp.zeros((), int),
            outputs=outputs,
            heavy_tails=np.False_,
        )

    def build_outputs(
        self, panel: StandardizedPanel, estimate: PointEstimate
    ) -> dict[str, Marginal]:
        assert self.penalty is not None
        xp = get_namespace(panel, estimate)
        unit_masks = panel.assignment.unit_masks
        effects = panel.scale * (tree_take(panel.outcomes.T, unit_masks.unit) - estimate.path)
        mean, variance = map_items(
            xp, lambda unit: _estimate_delta(*unit), (effects, unit_masks), 1
        )
        min_variance = (panel.scale * np.finfo(panel.Y.dtype).eps ** 0.6) ** 2
        return super().build_outputs(panel, estimate) | {
            "penalty": Point(self.penalty),
            "delta": Estimate(mean, variance + min_variance),
        }
