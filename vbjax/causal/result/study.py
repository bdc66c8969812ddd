"""The result of `vb.counterfactual`."""

__lazy_modules__ = ["matplotlib.figure", "vbjax.causal.plots"]

import dataclasses
from collections.abc import Hashable
from typing import final

import numpy as np
import pandas as pd
from jaxtyping import PRNGKeyArray
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from vbjax.causal.base import AbstractCounterfactualEstimator
from vbjax.causal.frame.fitting import fit_panel
from vbjax.causal.frame.panel import LabelledPanel
from vbjax.causal.plots import plot_effects, plot_event_study
from vbjax.causal.result.conformal import Conformal, run_conformal_inference
from vbjax.causal.result.cross_fitting import CrossFit, run_cross_fitting
from vbjax.causal.result.event_study import (
    PreTrendTest,
    build_pre_trend_test,
    estimate_event_effects,
)
from vbjax.causal.result.leave_one_out import LeaveOneOut, run_leave_one_out
from vbjax.causal.result.placebos import Placebos, run_placebo_test
from vbjax.causal.result.summary import summarize_study
from vbjax.causal.result.weights import AbstractWeights
from vbjax.dataframe.summary import Summary
from vbjax.inference.model import AbstractMethod


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Study(AbstractWeights):
    """The result of `vb.counterfactual`: estimates, a summary, plots and robustness checks.

    Attributes
    ----------
    method : estimator
        The counterfactual estimator.
    fit : Fit
        The underlying fit, in NumPy arrays whose axes are `panel.times` and `panel.units`. Given
        `transform="log"`, it is that of the logarithms.
    panel : LabelledPanel
        The data as arrays, with their labels.
    level : float
        The coverage of every interval.

    Examples
    --------
    >>> import vbjax as vb
    >>> panel = vb.datasets.prop99()
    >>> study = vb.counterfactual(
    ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.DiD()
    ... )
    >>> study.treated, round(study.att, 2)
    ('California', -27.35)
    >>> list(study.effects.columns)
    ['unit', 'time', 'observed', 'counterfactual', 'effect', 'lower', 'upper']
    """

    def summary(self) -> Summary:
        """Summarise the design, the effects with their intervals, and the basis of the intervals.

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
        >>> print(study.summary().splitlines()[0])
        Counterfactual by DiD
        """
        return summarize_study(self)

    def plot(self, ylabel: str | None = None) -> Figure:
        """Plot the outcome against its counterfactual, the effect, and the cumulative effect.

        Several treated units are averaged. If their adoption dates differ, plot the event study.

        Parameters
        ----------
        ylabel : str, optional
            The label of the vertical axes. By default, the name of the outcome column.

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> import vbjax as vb
        >>> panel = vb.datasets.prop99()
        >>> study = vb.counterfactual(
        ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.DiD()
        ... )
        >>> figure = study.plot(ylabel="Packs per capita")
        >>> len(figure.axes)
        3
        """
        if len(self.assignment.cohort_masks.unit) > 1:
            return self.plot_event_study(ylabel)
        treated_count = len(self.panel.treated_units)
        if treated_count == 1:
            title = str(self.treated)
            table = self.effects
            band = [bound[0] for bound in self._counterfactual_band]
        else:
            title = f"The mean of {treated_count} treated units"
            table = self._average_by_period()
            band = [np.asarray(table["observed"] - table[bound]) for bound in ("upper", "lower")]
        label = self.panel.outcome if ylabel is None else ylabel
        exposure = np.asarray(self.assignment.cohort_masks.exposure[0])
        return plot_effects(table, band, self.cumulative, exposure, self.level, title, label)

    def plot_event_study(self, ylabel: str | None = None) -> Figure:
        """Plot the average effect by periods since adoption, and the number of units in each.

        Parameters
        ----------
        ylabel : str, optional
            The label of the effect's axis. By default, the name of the outcome column.

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> import vbjax as vb
        >>> panel = vb.datasets.prop99()
        >>> study = vb.counterfactual(
        ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.DiD()
        ... )
        >>> study.plot_event_study().axes[0].get_ylabel()
        'cigsale'
        """
        label = self.panel.outcome if ylabel is None else ylabel
        return plot_event_study(self.event_study, self.level, label)

    def test_pre_trends(self) -> PreTrendTest:
        """Test that all leads of the event study are zero.

        Returns
        -------
        PreTrendTest
            The statistic and its `p_value`.

        Raises
        ------
        InputError
            If the estimator needs every pre-treatment period, so that none can be held out.

        Examples
        --------
        >>> import vbjax as vb
        >>> panel = vb.datasets.prop99()
        >>> study = vb.counterfactual(
        ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.DiD()
        ... )
        >>> study.test_pre_trends().p_value > 0.1
        True
        """
        leads = estimate_event_effects(self._lead_fit, self._start_numbers, in_levels=False)
        return build_pre_trend_test(leads)

    def placebos(self, most: int = 200) -> Placebos:
        """Run the in-space placebo test, which assigns the treatment to each donor in turn.

        Parameters
        ----------
        most : int, default 200
            The maximum number of placebo donors, sampled at even quantiles of their level.

        Returns
        -------
        Placebos
            Each unit's post- to pre-treatment RMSPE ratio, and the permutation p-value.

        References
        ----------
        Abadie, A., Diamond, A. and Hainmueller, J. (2010). Synthetic control methods for
        comparative case studies: estimating the effect of California's tobacco control program.
        Journal of the American Statistical Association 105(490), 493-505.

        Examples
        --------
        >>> import vbjax as vb
        >>> panel = vb.datasets.prop99()
        >>> study = vb.counterfactual(
        ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.SyntheticControl()
        ... )
        >>> round(study.placebos().p_value, 3)
        0.077
        """
        return run_placebo_test(self, most)

    def placebo_in_time(self, start: Hashable) -> "Study":
        """Refit on the pre-treatment periods, with the treatment backdated to `start`.

        Parameters
        ----------
        start : period label
            The first period of the placebo treatment. It must precede every real adoption date.

        Returns
        -------
        Study
            The placebo study, whose effect should be near zero.

        Examples
        --------
        >>> import vbjax as vb
        >>> panel = vb.datasets.prop99()
        >>> study = vb.counterfactual(
        ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.SyntheticControl()
        ... )
        >>> round(study.placebo_in_time(1982).att, 1)
        -3.4
        """
        return fit_study(self.method, self.panel.backdate_treatment(start), self.level)

    def leave_one_out(self, most: int = 50) -> LeaveOneOut:
        """Re-estimate the average effect without each donor that has a non-zero weight.

        Parameters
        ----------
        most : int, default 50
            The maximum number of donors to leave out, in descending order of absolute weight.

        Returns
        -------
        LeaveOneOut
            The average effect without each donor.

        Examples
        --------
        >>> import vbjax as vb
        >>> panel = vb.datasets.prop99()
        >>> study = vb.counterfactual(
        ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.SyntheticControl()
        ... )
        >>> study.leave_one_out(most=2).table.set_index("donor")["att"].round(1).to_dict()
        {'Montana': -18.0, 'Utah': -19.1}
        """
        return run_leave_one_out(self, most)

    def conformal(self, null: ArrayLike = 0.0, permutations: str = "moving block") -> Conformal:
        """Test a path of effects by permuting residuals, and invert the test for each period.

        It needs one adoption date, and an estimator that ignores the order of the periods.

        Parameters
        ----------
        null : float or array_like, default 0.0
            The effect under the null hypothesis: one number, or one for each treated period.
        permutations : {"moving block", "iid"}, default "moving block"
            "moving block" shifts the residuals cyclically, which allows autocorrelation. "iid"
            permutes them at random.

        Returns
        -------
        Conformal
            The p-value of `null`, and a pointwise interval for each treated period.

        References
        ----------
        Chernozhukov, Wüthrich and Zhu (2021). An exact and robust conformal inference method for
        counterfactual and synthetic controls. Journal of the American Statistical Association
        116(536).

        Examples
        --------
        >>> import vbjax as vb
        >>> panel = vb.datasets.prop99()
        >>> study = vb.counterfactual(
        ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.DiD()
        ... )
        >>> round(study.conformal().p_value, 3)
        0.355
        """
        return run_conformal_inference(self, null, permutations)

    def cross_fit(self, folds: int = 3) -> CrossFit:
        """Debias the average effect with held-out pre-treatment blocks, and run a t-test.

        It needs one adoption date, and an estimator that ignores the order of the periods.

        Parameters
        ----------
        folds : int, default 3
            The number of blocks, at least 2. The test has `folds - 1` degrees of freedom.

        Returns
        -------
        CrossFit
            The debiased effect, with its standard error, interval and p-value.

        References
        ----------
        Chernozhukov, Wüthrich and Zhu. A t-test for synthetic controls. arXiv:1812.10820.

        Examples
        --------
        >>> import vbjax as vb
        >>> panel = vb.datasets.prop99()
        >>> study = vb.counterfactual(
        ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.SyntheticControl()
        ... )
        >>> round(study.cross_fit(folds=3).att, 1)
        -18.0
        """
        return run_cross_fitting(self, folds)

    def _average_by_period(self) -> pd.DataFrame:
        """Return `effects` averaged over the treated units, and NaN where none has an outcome."""
        weights = self.panel.weigh_cells(self.panel.data.observed)
        has_outcome = weights.any(axis=0)
        effects = self._contrasts.average(weights, has_outcome.cumsum() - 1)
        columns = {"observed": effects.observed, "counterfactual": effects.counterfactual}
        table = pd.DataFrame(columns | self._build_effect_columns(effects))
        table = table.set_axis(self.panel.times[has_outcome]).reindex(self.panel.times)
        return table.reset_index(names="time")


def fit_study(
    estimator: AbstractCounterfactualEstimator,
    panel: LabelledPanel,
    level: float,
    sampler: AbstractMethod | None = None,
    key: PRNGKeyArray | None = None,
) -> Study:
    """Fit `estimator` to the usable part of `panel`."""
    return Study(estimator, *fit_panel(estimator, panel, sampler, key), level)
