"""The result of `Study.conformal`."""

import dataclasses
from typing import final

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from vbjax.backend.conversion import as_array
from vbjax.causal.inference.conformal import (
    compute_critical_rank,
    compute_intervals,
    compute_p_value,
)
from vbjax.causal.inference.refitting import Refitter
from vbjax.causal.result.effects import AbstractEffects
from vbjax.causal.result.summary import describe_rejection_rate
from vbjax.dataframe.summary import (
    AbstractSummarized,
    Summary,
    format_bound_headings,
    format_percent,
    wrap_paragraph,
)
from vbjax.validation import Check, enforce_checks, is_not_finite, require_choice, require_shape

PERMUTATIONS = ("moving block", "iid")


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Conformal(AbstractSummarized):
    """A joint permutation test of the effects in all treated periods, and an interval for each.

    Attributes
    ----------
    p_value : float
        The p-value of the null hypothesis.
    placebo_rejection_rate : float
        How often the same test rejects, at `1 - level`, when up to 40 donors are treated in turn.
    intervals : DataFrame
        The columns `time, effect, lower, upper`. A bound is the farthest effect not rejected.
    level : float
        The coverage of the intervals.
    permutations : str
        The permutation scheme of `p_value`.
    note : str
        The reason for any infinite interval; otherwise empty.

    Examples
    --------
    >>> import vbjax as vb
    >>> panel = vb.datasets.prop99()
    >>> study = vb.counterfactual(
    ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.DiD()
    ... )
    >>> study.conformal().intervals.shape
    (12, 4)
    """

    p_value: float
    placebo_rejection_rate: float
    intervals: pd.DataFrame
    level: float
    permutations: str
    note: str

    def summary(self) -> Summary:
        """Summarise the p-value and the intervals.

        Returns
        -------
        Summary
            Text, with `to_latex()` and `to_html()`.

        Examples
        --------
        >>> import vbjax as vb
        >>> panel = vb.datasets.prop99()
        >>> study = vb.counterfactual(
        ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.DiD()
        ... )
        >>> print(study.conformal().summary().splitlines()[0])
        Conformal inference
        """
        facts = {"p-value": f"{self.p_value:.3g}", "Permutations": self.permutations}
        facts |= describe_rejection_rate(self.placebo_rejection_rate, self.level)
        table = self.intervals.set_index("time").rename_axis(None)
        table = table.set_axis(["effect", *format_bound_headings(self.level)], axis=1)
        return Summary("Conformal inference", facts, table, wrap_paragraph(self.note))


def _explain_infinite_bounds(bounds: np.ndarray, pre_count: int, level: float) -> str:
    if compute_critical_rank(pre_count, level) == 1:
        return (
            f"With {pre_count} periods before treatment no p-value is below 1/{pre_count + 1}, so "
            f"no effect can be rejected at {format_percent(level)} and the intervals are infinite."
        )
    if np.isinf(bounds).any():
        return "Some intervals are infinite: the refitted method can absorb an effect of any size."
    return ""


def run_conformal_inference(
    study: AbstractEffects, null: ArrayLike, permutations: str
) -> Conformal:
    """Implement `Study.conformal`."""
    require_choice("permutations", permutations, PERMUTATIONS)
    refitter = Refitter(*study._prepare_refit(study.panel.data), "Conformal inference")
    post_treatment = study.assignment.first_cohort.exposure
    null_values = as_array(null, "null")
    require_shape("null", null_values, (), (int(post_treatment.sum()),))
    is_invalid = null_values is None or is_not_finite(null_values).any()
    enforce_checks([Check(is_invalid, "null must be finite.")])
    null_path = np.zeros(len(post_treatment))
    null_path[post_treatment] = null_values

    intervals = compute_intervals(refitter, study.level)
    table = pd.DataFrame(intervals, columns=["effect", "lower", "upper"])
    table.insert(0, "time", study.panel.times[refitter.post_treatment])
    note = _explain_infinite_bounds(intervals, int(refitter.pre_treatment.sum()), study.level)
    iid = permutations == "iid"
    rejection_rate = refitter.compute_rejection_rate(
        lambda placebo: compute_p_value(placebo, np.zeros_like(null_path), iid), study.level
    )
    p_value = compute_p_value(refitter, null_path, iid)
    return Conformal(p_value, rejection_rate, table, study.level, permutations, note)
