"""The result of `vb.publication_effect`."""

__lazy_modules__ = ["vbjax.applications.publication.plots"]

import dataclasses
import functools
import textwrap
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple, final

import numpy as np
import pandas as pd

from vbjax.applications.publication.counterfactuals import SignalEffects
from vbjax.applications.publication.design import EventDesign
from vbjax.applications.publication.frame import Anomalies
from vbjax.applications.publication.plots import (
    plot_cumulative_returns,
    plot_event_study,
    plot_mean_returns,
)
from vbjax.applications.publication.pooling import EffectPooler
from vbjax.dataframe.fitting import fit_in_float64
from vbjax.dataframe.result import build_long_table, select_names
from vbjax.dataframe.summary import AbstractSummarized, Summary, format_number, format_percent
from vbjax.models.robust.data import EstimateData
from vbjax.models.robust.model import RobustEB
from vbjax.models.robust.result import RobustResult
from vbjax.validation import require_choice

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PRE_EVENT_YEARS = 10
MAX_DEFAULT_LINES = 20
MAX_DEFAULT_BARS = 240

type SignalNames = Hashable | Sequence[Hashable] | None


class EventEstimates(NamedTuple):
    """The design and each method's estimates for one event, and the number of factors."""

    design: EventDesign
    effects_by_method: dict[str, SignalEffects]
    factor_count: int

    def build_pooler(self, level: float) -> EffectPooler:
        """Return the pooler for every method. It uses the factor model's untreated residuals."""
        return self.effects_by_method["factors"].build_pooler(self.design, level)


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PublicationStudy(AbstractSummarized):
    """The result of `vb.publication_effect`. Effects are on the mean monthly return, in its units.

    An `event` is "publication" or "sample end", and a `method` is "factors" or "TVPControl".

    Attributes
    ----------
    level : float
        Confidence level of every interval.

    Examples
    --------
    >>> import vbjax as vb
    >>> returns, signals = vb.simulate_anomalies(signals=16, effect=-3)
    >>> study = vb.publication_effect(returns, signals, horizon=3, least_controls=5)
    >>> study.averages.columns.tolist()
    ['event', 'window', 'method', 'effect', 'se', 'lower', 'upper', 'signals']
    """

    anomalies: Anomalies
    event_estimates: dict[str, EventEstimates]
    level: float

    @functools.cached_property
    def by_signal(self) -> pd.DataFrame:
        """Each signal's sample and publication years, and its mean return in four windows.

        The windows are `in_sample`; `between` the sample's end and the end of the publication
        year; `post`, after that year; and `pre`, all months that are not in `post`.
        """
        returns, years = self.anomalies
        windows = {
            "in_sample": (years["sample_start"], years["sample_end"]),
            "between": (years["sample_end"] + 1, years["pub_year"]),
            "post": (years["pub_year"] + 1, np.inf),
            "pre": (-np.inf, years["pub_year"]),
        }
        means = {
            name: returns.where(self.anomalies.build_month_mask(first, last)).mean()
            for name, (first, last) in windows.items()
        }
        return years.assign(**means)

    @property
    def means(self) -> pd.Series:
        """The mean return in each window of `by_signal`, averaged over the signals."""
        return self.by_signal[["in_sample", "between", "post", "pre"]].mean()

    @property
    def controls(self) -> pd.DataFrame:
        """The number of untreated signals by `event` and `year`, and whether the year is `used`."""
        tables = {}
        for event, (design, _, _) in self.event_estimates.items():
            counts = design.control_counts
            is_used = counts.index.isin(design.used_years)
            tables[event] = pd.DataFrame({"controls": counts, "used": is_used})
        return pd.concat(tables, names=["event"]).reset_index()

    @functools.cached_property
    def averages(self) -> pd.DataFrame:
        """The mean effect over signals and years, by `event`, `window` and `method`.

        With the event at the sample's end, the window "unpublished" measures selection alone. The
        "difference" between the published and the unpublished years measures publication alone.
        """
        is_published = self.event_estimates["publication"].design.event_time > 0
        rows = []
        for event, estimates in self.event_estimates.items():
            pooler = estimates.build_pooler(self.level)
            treated = estimates.design.treated_mask
            windows = {"all": [treated]}
            if event == "sample end":
                unpublished = treated & ~is_published
                published = treated & is_published
                has_both = unpublished.any(axis=0) & published.any(axis=0)
                windows["unpublished"] = [unpublished]
                windows["published"] = [published]
                windows["difference"] = [published & has_both, unpublished & has_both]
            for window, masks in windows.items():
                for method, effects in estimates.effects_by_method.items():
                    average = pooler.estimate_average(
                        effects.differences, *masks, covariate=effects.covariate
                    )
                    rows.append({"event": event, "window": window, "method": method, **average})
        return pd.DataFrame(rows)

    @functools.cached_property
    def event_study(self) -> pd.DataFrame:
        """The mean effect by `event_time`, in years; 1 is the first year after the event's."""
        rows = []
        for event, estimates in self.event_estimates.items():
            pooler = estimates.build_pooler(self.level)
            design = estimates.design
            event_time = design.event_time
            cells = design.treated_mask | (design.untreated_mask & design.treated_mask.any(axis=0))
            for method, effects in estimates.effects_by_method.items():
                for time in range(1 - PRE_EVENT_YEARS, event_time[cells].max() + 1):
                    mask = cells & (event_time == time)
                    average = pooler.estimate_average(
                        effects.differences, mask, covariate=effects.covariate
                    )
                    rows.append({"event": event, "method": method, "event_time": time, **average})
        return pd.DataFrame(rows).dropna().reset_index(drop=True)

    def _get_effects(self, event: str, method: str) -> tuple[EventDesign, SignalEffects]:
        require_choice("event", event, self.event_estimates)
        design, effects_by_method, _ = self.event_estimates[event]
        require_choice("method", method, effects_by_method)
        return design, effects_by_method[method]

    def counterfactuals(self, event: str = "publication", method: str = "factors") -> pd.DataFrame:
        """Return the observed and counterfactual mean return of each treated signal and year.

        Parameters
        ----------
        event : {"publication", "sample end"}, default "publication"
            Event after whose year a signal is treated.
        method : {"factors", "TVPControl"}, default "factors"
            Estimator of the counterfactual returns.

        Returns
        -------
        pandas.DataFrame
            `year`, `signal`, `observed`, `counterfactual` and their difference, `effect`.

        Examples
        --------
        >>> import vbjax as vb
        >>> returns, signals = vb.simulate_anomalies(signals=16, effect=-3)
        >>> study = vb.publication_effect(returns, signals, horizon=3, least_controls=5)
        >>> study.counterfactuals(method="TVPControl").columns.tolist()
        ['year', 'signal', 'observed', 'counterfactual', 'effect']
        """
        design, effects = self._get_effects(event, method)
        observed = design.yearly_returns.to_numpy()
        columns = {
            "observed": observed,
            "counterfactual": observed - effects.differences,
            "effect": effects.differences,
        }
        years, signals = design.yearly_returns.axes
        table = build_long_table(columns, {"year": years, "signal": signals})
        return table[design.treated_mask.ravel()].dropna().reset_index(drop=True)

    def shrunk(self, event: str = "publication", method: str = "factors") -> RobustResult:
        """Shrink each signal's average effect towards the mean, by `RobustEB`.

        Parameters
        ----------
        event : {"publication", "sample end"}, default "publication"
            Event after whose year a signal is treated.
        method : {"factors", "TVPControl"}, default "factors"
            Estimator of the counterfactual returns.

        Returns
        -------
        RobustResult
            Its `effects()` has a row for each signal. A signal with no estimate gets the mean.

        Examples
        --------
        >>> import vbjax as vb
        >>> returns, signals = vb.simulate_anomalies(signals=16, effect=-3)
        >>> study = vb.publication_effect(returns, signals, horizon=3, least_controls=5)
        >>> len(study.shrunk().effects())
        16
        """
        design, effects = self._get_effects(event, method)
        model = RobustEB(level=self.level)
        names = design.yearly_returns.columns
        data = EstimateData(effects.average_effects, effects.standard_errors)
        fit = fit_in_float64(model, data, {"row": names})
        return RobustResult(model, fit, "effect ~ 1", data, names, ["Intercept"], 0)

    def summary(self) -> Summary:
        """Summarise the unadjusted mean returns, the estimation samples and the average effects.

        Returns
        -------
        Summary
            Text that also renders as HTML or LaTeX.

        Examples
        --------
        >>> import vbjax as vb
        >>> returns, signals = vb.simulate_anomalies(signals=16, effect=-3)
        >>> study = vb.publication_effect(returns, signals, horizon=3, least_controls=5)
        >>> print(study.summary())
        Publication effect
        ==================
        Sample          16 signals, 1965-01 to 2024-12
        ...
        """
        means = self.means.map(format_number)
        returns = self.anomalies.returns
        facts = {
            "Sample": f"{returns.shape[1]} signals, {returns.index[0]} to {returns.index[-1]}",
            "Mean return": f"{means['in_sample']} in sample, {means['between']} from then to "
            f"publication, {means['post']} after it",
        }
        for event, (design, _, factor_count) in self.event_estimates.items():
            years = design.yearly_returns.index[design.treated_mask.any(axis=1)]
            signal_count = design.treated_mask.any(axis=0).sum()
            facts[f"By {event}"] = (
                f"{signal_count} signals estimated in {years[0]} to {years[-1]}, with "
                f"{design.control_counts[years].min()} or more controls; {factor_count} factors"
            )
        note = (
            f"Mean effects, with {format_percent(self.level)} intervals. Signals were selected "
            "for high in-sample returns, so an effect dated at publication includes regression to "
            "the mean. Dated at the sample's end, 'unpublished' is that selection alone, and "
            "'difference' is what publication adds to it."
        )
        table = self.averages.set_index(["event", "window", "method"])
        return Summary("Publication effect", facts, table, textwrap.fill(note, 80))

    def _select_signals(self, signals: SignalNames, max_count: int) -> pd.DataFrame:
        """Return the rows of `by_signal`; by default `max_count`, spread over publication years."""
        table = self.by_signal.sort_values("pub_year", kind="stable")
        if signals is not None:
            return table.loc[select_names(signals, list(table.index), "signal")]
        positions = np.linspace(0, len(table) - 1, min(max_count, len(table)))
        return table.iloc[positions.round().astype(int)]

    def plot_cumulative(self, signals: SignalNames = None) -> "Figure":
        """Draw cumulative returns, solid before publication and dashed after it.

        Parameters
        ----------
        signals : label or sequence of labels, optional
            Signals to draw; by default up to 20, evenly spaced in order of publication.

        Returns
        -------
        matplotlib.figure.Figure
            One panel for every five signals.

        Examples
        --------
        >>> import vbjax as vb
        >>> returns, signals = vb.simulate_anomalies(signals=16, effect=-3)
        >>> study = vb.publication_effect(returns, signals, horizon=3, least_controls=5)
        >>> figure = study.plot_cumulative(["Simulated001", "Simulated002"])
        """
        publication_years = self._select_signals(signals, MAX_DEFAULT_LINES)["pub_year"]
        return plot_cumulative_returns(self.anomalies.returns, publication_years)

    def plot_means(self, signals: SignalNames = None) -> "Figure":
        """Draw each signal's mean return before and after publication.

        Parameters
        ----------
        signals : label or sequence of labels, optional
            Signals to draw; by default up to 240, evenly spaced in order of publication.

        Returns
        -------
        matplotlib.figure.Figure
            A pair of bars for each signal.

        Examples
        --------
        >>> import vbjax as vb
        >>> returns, signals = vb.simulate_anomalies(signals=16, effect=-3)
        >>> study = vb.publication_effect(returns, signals, horizon=3, least_controls=5)
        >>> figure = study.plot_means()
        """
        return plot_mean_returns(self._select_signals(signals, MAX_DEFAULT_BARS))

    def plot(self) -> "Figure":
        """Draw the event study of each event and method, above the number of controls by year.

        Returns
        -------
        matplotlib.figure.Figure
            One column for each event.

        Examples
        --------
        >>> import vbjax as vb
        >>> returns, signals = vb.simulate_anomalies(signals=16, effect=-3)
        >>> study = vb.publication_effect(returns, signals, horizon=3, least_controls=5)
        >>> figure = study.plot()
        """
        return plot_event_study(self.event_study, self.controls, self.level)
