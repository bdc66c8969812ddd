"""The cohorts' forecasts, arranged by treated unit and in the data's units."""

from jaxtyping import Int

from vbjax.backend.indexing import tree_take
from vbjax.backend.namespace import get_namespace
from vbjax.backend.reductions import stable_max
from vbjax.causal.forecast import Forecast
from vbjax.causal.standardization import StandardizedPanel
from vbjax.causal.tvp_control.cohort import Cohort
from vbjax.causal.tvp_control.posterior import CohortForecast
from vbjax.posterior.marginals import IndependentNormal, Marginal, Point
from vbjax.typing import Array

# With more weights than this over all periods, the output holds only those after treatment.
MAX_WEIGHT_CELLS = 10_000_000


def find_member_indices(
    panel: StandardizedPanel, cohorts: Cohort
) -> tuple[Int[Array, " treated"], Int[Array, " treated"]]:
    """Return each treated unit's index into the stack `cohorts`, and into that cohort's members."""
    cohort_index = panel.assignment.cohort_index
    members = tree_take(cohorts.members, cohort_index)
    return cohort_index, (members == panel.assignment.unit_masks.unit[:, None]).argmax(axis=1)


def build_forecast(panel: StandardizedPanel, cohorts: Cohort, stack: CohortForecast) -> Forecast:
    """Return the forecast of every treated unit from the `stack` of its cohorts' forecasts."""
    xp = get_namespace(panel, stack)
    units = panel.assignment.unit_masks.unit
    cohort_index, member_index = find_member_indices(panel, cohorts)
    mean, errors, average, weights, changes = tree_take(
        (stack.mean, stack.errors, stack.average, stack.weights, stack.weight_changes),
        (cohort_index, member_index),
    )
    offsets = tree_take(panel.offset.T, units)
    paths = offsets + panel.scale * (mean - panel.location)
    paths = xp.where(panel.has_zero_minimum, xp.maximum(paths, 0), paths)

    scales = xp.exp(stack.log_scale)
    ratios = tree_take(scales, (cohort_index, units))[:, None] / tree_take(scales, cohort_index)
    transition = tree_take(stack.transition, cohort_index)
    outcomes = (panel.offset + panel.scale * panel.Y).T
    final_weights, changes = weights * ratios, changes * ratios
    trend = paths - final_weights @ outcomes - transition * (changes @ outcomes)
    weight_paths = final_weights[:, None]
    if transition.size * len(outcomes) <= MAX_WEIGHT_CELLS:
        weight_paths = weight_paths + transition[:, :, None] * changes[:, None]

    average_mean = panel.compute_average_offsets() + panel.scale * average.error
    outputs: dict[str, Marginal] = {
        "weights": Point(weight_paths),
        "trend": Point(trend),
        "average_counterfactual": IndependentNormal(
            average_mean, panel.scale**2 * average.variance
        ),
    }
    return Forecast(
        mean=(paths - offsets) / panel.scale,
        errors=errors,
        df=-stable_max(-stack.df),
        weights=weights,
        placebo_count=(cohorts.placebo_weights[0] > 0.5).sum(),
        outputs=outputs,
        heavy_tails=xp.asarray(True),
        is_censored=panel.has_zero_minimum,
    )
