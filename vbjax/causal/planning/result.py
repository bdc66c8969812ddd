"""The results of `vb.analyze_power` and `vb.select_test_units`."""

__lazy_modules__ = ["matplotlib.figure", "vbjax.causal.planning.plots"]

import dataclasses
from collections.abc import Hashable
from typing import final

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from vbjax.causal.planning.plots import plot_power, plot_selection
from vbjax.causal.planning.trials import Planner, Trials
from vbjax.causal.result.summary import format_units
from vbjax.dataframe.summary import AbstractSummarized, Summary, format_percent, wrap_paragraph

GRID_POINT_COUNT = 41
# The default grid of effects ends at this multiple of the largest detectable one.
GRID_MARGIN = 1.5
SUMMARY_SET_COUNT = 10


def _format_estimates(table: pd.DataFrame) -> pd.DataFrame:
    columns = ["detectable_effect", "detectable_lift", "standard_error", "placebo_rmse"]
    lifts = table["detectable_lift"].map("{:.1%}".format)
    headings = ["detectable effect", "lift", "standard error", "placebo RMSE"]
    return table.assign(detectable_lift=lifts)[columns].set_axis(headings, axis=1)


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PowerAnalysis(AbstractSummarized):
    """The result of `vb.analyze_power`.

    An effect is an average over the treated units and periods, as `Study.att` is. A lift is that
    over the average counterfactual.

    Attributes
    ----------
    table : DataFrame
        For each `duration`: `detectable_effect`, `detectable_lift`, the `standard_error` of the
        average effect, and `placebo_rmse`, its actual error in up to three windows.
    curve : DataFrame
        The columns `duration, effect, lift, power`.
    treated : list
        The units to treat.
    outcome, method : str
        The names of the outcome column and of the estimator.
    power, level : float
        The power of a detectable effect, and the coverage of the interval that tests it.

    Examples
    --------
    >>> import vbjax as vb
    >>> panel = vb.datasets.prop99().query("year < 1989")
    >>> analysis = vb.analyze_power(
    ...     panel, "cigsale", "state", "year", treated="Texas", durations=5, lifts=0
    ... )
    >>> analysis.curve["power"].round(2).tolist()
    [0.1]
    """

    table: pd.DataFrame
    curve: pd.DataFrame
    treated: list[Hashable]
    outcome: str
    method: str
    power: float
    level: float

    def summary(self) -> Summary:
        """Summarise the detectable effect at each duration.

        Returns
        -------
        Summary
            Text, with `to_latex()` and `to_html()`.

        Examples
        --------
        >>> import vbjax as vb
        >>> panel = vb.datasets.prop99().query("year < 1989")
        >>> analysis = vb.analyze_power(
        ...     panel, "cigsale", "state", "year", treated="Texas", durations=5
        ... )
        >>> print(analysis.summary().splitlines()[0])
        Power of TVPControl
        """
        facts = {"Treated": format_units(self.treated), **self._describe_test()}
        table = _format_estimates(self.table.set_index("duration").rename_axis(None))
        return Summary(f"Power of {self.method}", facts, table.rename(index="{} periods".format))

    def plot(self) -> Figure:
        """Plot the power against the lift, and the detectable lift against the duration.

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> import vbjax as vb
        >>> panel = vb.datasets.prop99().query("year < 1989")
        >>> analysis = vb.analyze_power(
        ...     panel, "cigsale", "state", "year", treated="Texas", durations=5
        ... )
        >>> len(analysis.plot().axes)
        2
        """
        return plot_power(self.table, self.curve, self.power, self.outcome)

    def _describe_test(self) -> dict[str, str]:
        size, power = format_percent(1 - self.level), format_percent(self.power)
        return {"Outcome": self.outcome, "Test": f"two-sided at {size}, with {power} power"}


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class UnitSelection(AbstractSummarized):
    """The result of `vb.select_test_units`.

    Attributes
    ----------
    table : DataFrame
        Each set's `units`, as a tuple, and its `screening_error`. The shortlisted sets come first,
        best first, and also have the columns of `PowerAnalysis.table`.
    analysis : PowerAnalysis
        The power of the best set.
    criterion : str
        The column of `table` that ranks the shortlist.

    Examples
    --------
    >>> import vbjax as vb
    >>> panel = vb.datasets.prop99().query("year < 1989")
    >>> selection = vb.select_test_units(
    ...     panel, "cigsale", "state", "year", unit_count=2, duration=3, shortlist=2
    ... )
    >>> selection.criterion
    'detectable_lift'
    """

    table: pd.DataFrame
    analysis: PowerAnalysis
    criterion: str

    @property
    def best(self) -> list[Hashable]:
        """The units of the best set, for `treated=`."""
        return list(self.table["units"].iloc[0])

    def summary(self) -> Summary:
        """Summarise the ten best sets.

        Returns
        -------
        Summary
            Text, with `to_latex()` and `to_html()`.

        Examples
        --------
        >>> import vbjax as vb
        >>> panel = vb.datasets.prop99().query("year < 1989")
        >>> selection = vb.select_test_units(
        ...     panel, "cigsale", "state", "year", unit_count=2, duration=3, shortlist=2
        ... )
        >>> print(selection.summary().splitlines()[0])
        Units to treat
        """
        analysis, shortlist = self.analysis, self._shortlist
        facts = analysis._describe_test() | {
            "Duration": f"{analysis.table['duration'].iloc[0]} periods",
            "Sets": f"{len(self.table):,} screened, {len(shortlist)} analysed by {analysis.method}",
        }
        note = "The best sets are the easiest to predict, and need not represent the other units."
        table = _format_estimates(shortlist.head(SUMMARY_SET_COUNT))
        return Summary("Units to treat", facts, table, wrap_paragraph(note))

    def plot(self) -> Figure:
        """Plot the detectable effect of up to twenty shortlisted sets.

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> import vbjax as vb
        >>> panel = vb.datasets.prop99().query("year < 1989")
        >>> selection = vb.select_test_units(
        ...     panel, "cigsale", "state", "year", unit_count=2, duration=3, shortlist=2
        ... )
        >>> len(selection.plot().axes)
        1
        """
        values = self._shortlist[self.criterion]
        return plot_selection(values, self.analysis.power, self.analysis.outcome)

    @property
    def _shortlist(self) -> pd.DataFrame:
        table = self.table.dropna(subset="detectable_effect")
        return table.set_axis([", ".join(map(str, units)) for units in table["units"]])


def build_power_analysis(
    planner: Planner, trials: list[Trials], lifts: np.ndarray | None
) -> PowerAnalysis:
    """Return the analysis of one set's `trials`, with the power at `lifts` or on a grid."""
    table = pd.DataFrame(map(planner.describe_trials, trials))
    grid = np.linspace(0, GRID_MARGIN * table["detectable_effect"].max(), GRID_POINT_COUNT)

    def tabulate_power(trial: Trials) -> pd.DataFrame:
        effects = grid if lifts is None else lifts * trial.baseline
        power = trial.effects.compute_power(effects, planner.level)
        columns = {"effect": effects, "lift": effects / trial.baseline, "power": power}
        return pd.DataFrame({"duration": trial.duration} | columns)

    return PowerAnalysis(
        table=table,
        curve=pd.concat(map(tabulate_power, trials), ignore_index=True),
        treated=trials[0].panel.treated_units.tolist(),
        outcome=planner.panel.outcome,
        method=planner.estimator.name,
        power=planner.power,
        level=planner.level,
    )
