"""The result of `Study.cross_fit`."""

import dataclasses
from typing import final

from vbjax.causal.inference.cross_fitting import estimate_debiased_att
from vbjax.causal.inference.refitting import Refitter
from vbjax.causal.result.effects import AbstractEffects
from vbjax.causal.result.summary import describe_rejection_rate
from vbjax.dataframe.summary import AbstractSummarized, Summary, format_number, format_percent


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CrossFit(AbstractSummarized):
    """The average effect minus its bias in held-out pre-treatment periods, with a t-test.

    Attributes
    ----------
    att, standard_error : float
        The debiased average effect and its standard error.
    interval : tuple of float
        The interval for `att`, with coverage `level`.
    p_value : float
        The two-sided p-value for no average effect.
    placebo_rejection_rate : float
        How often the same test rejects, at `1 - level`, when up to 40 donors are treated in turn.
    folds : int
        The number of held-out blocks.

    Examples
    --------
    >>> import vbjax as vb
    >>> panel = vb.datasets.prop99()
    >>> study = vb.counterfactual(
    ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.SyntheticControl()
    ... )
    >>> [round(bound, 1) for bound in study.cross_fit().interval]
    [-22.6, -13.4]
    """

    att: float
    standard_error: float
    interval: tuple[float, float]
    p_value: float
    placebo_rejection_rate: float
    folds: int
    level: float

    def summary(self) -> Summary:
        """Summarise the estimate, its interval and the p-value.

        Returns
        -------
        Summary
            Text, with `to_latex()` and `to_html()`.

        Examples
        --------
        >>> import vbjax as vb
        >>> panel = vb.datasets.prop99()
        >>> study = vb.counterfactual(
        ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.SyntheticControl()
        ... )
        >>> print(study.cross_fit().summary().splitlines()[0])
        Cross-fitted t-test
        """
        lower, upper = map(format_number, self.interval)
        facts = {
            "Average effect": format_number(self.att),
            "Standard error": f"{format_number(self.standard_error)}, from {self.folds} folds",
            f"{format_percent(self.level)} interval": f"{lower} to {upper}",
            "p-value": f"{self.p_value:.3g}",
            **describe_rejection_rate(self.placebo_rejection_rate, self.level),
        }
        return Summary("Cross-fitted t-test", facts)


def run_cross_fitting(study: AbstractEffects, folds: int) -> CrossFit:
    """Implement `Study.cross_fit`."""
    refitter = Refitter(*study._prepare_refit(study.panel.data), "The cross-fitted t-test")
    att = estimate_debiased_att(refitter, folds)
    lower, upper = att.interval(study.level)
    return CrossFit(
        att=float(att.mean),
        standard_error=float(att.scale),
        interval=(float(lower), float(upper)),
        p_value=float(att.p_value()),
        placebo_rejection_rate=refitter.compute_rejection_rate(
            lambda placebo: float(estimate_debiased_att(placebo, folds).p_value()), study.level
        ),
        folds=folds,
        level=study.level,
    )
