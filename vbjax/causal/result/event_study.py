"""The event study, whose leads are out of sample, and the result of `Study.test_pre_trends`."""

import dataclasses
from typing import NamedTuple, final

import numpy as np
import pandas as pd

from vbjax.causal.contrasts import Contrasts, Effects
from vbjax.causal.frame.fitting import FittedPanel, get_distribution
from vbjax.causal.inference.maximum_t import run_pre_trend_test, simulate_errors
from vbjax.causal.treatment_assignment import find_post_treatment_cells
from vbjax.dataframe.summary import AbstractSummarized, Summary, wrap_paragraph


class EventEffects(NamedTuple):
    """The average effect at each event time, its number of units, and the errors' covariance.

    `horizons` are the mean numbers of periods since the units' training samples ended.
    """

    event_times: np.ndarray
    unit_counts: np.ndarray
    effects: Effects
    covariance: np.ndarray
    horizons: np.ndarray


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PreTrendTest(AbstractSummarized):
    """The joint test that the leads of the event study are zero.

    Attributes
    ----------
    p_value : float
        The probability of leads this extreme, if the estimator's assumptions hold before treatment.
    statistic : float
        The t statistic of a linear trend in the leads. The test also covers other shapes.
    event_times : tuple of int
        The leads that were tested.

    Examples
    --------
    >>> import vbjax as vb
    >>> panel = vb.datasets.prop99()
    >>> study = vb.counterfactual(
    ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.DiD()
    ... )
    >>> len(study.test_pre_trends().event_times)
    14
    """

    p_value: float
    statistic: float
    event_times: tuple[int, ...]

    def summary(self) -> Summary:
        """Summarise the statistic and the p-value.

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
        >>> print(study.test_pre_trends().summary().splitlines()[0])
        Pre-trend test
        """
        first, last = self.event_times[0], self.event_times[-1]
        facts = {
            "Leads": f"{len(self.event_times)}, at event times {first} to {last}",
            "Trend's t statistic": f"{self.statistic:.2f}",
            "p-value": f"{self.p_value:.3g}",
        }
        note = "Each lead is forecast by a fit that ends before the leads begin."
        return Summary("Pre-trend test", facts, wrap_paragraph(note))


def estimate_event_effects(fitted: FittedPanel, starts: pd.Series, in_levels: bool) -> EventEffects:
    """Average the observed cells from each unit's first treated one on, by event time.

    `starts` has the period number of each unit's event time zero. If not `in_levels`, the effects
    on a transformed outcome stay in logarithms.
    """
    fit, panel = fitted
    post_cells = find_post_treatment_cells(panel.data)
    weights = panel.weigh_cells(panel.data.observed & post_cells)
    unit_starts = starts.loc[panel.treated_units].to_numpy()
    cell_times = panel.period_numbers - unit_starts[:, None]
    event_times, unit_counts = np.unique(cell_times[weights > 0], return_counts=True)
    groups = np.searchsorted(event_times, cell_times).clip(max=len(event_times) - 1)
    contrasts = Contrasts(get_distribution(fit), panel.data.is_log and in_levels)
    horizons = post_cells.cumsum(axis=0).T[post_cells.any(axis=0)]
    total_horizons, total_weights = (
        np.bincount(groups.ravel(), values.ravel()) for values in (weights * horizons, weights)
    )
    return EventEffects(
        event_times,
        unit_counts,
        contrasts.average(weights, groups),
        contrasts.compute_covariance(weights, groups),
        total_horizons / total_weights,
    )


def tabulate_event_study(parts: list[EventEffects], level: float) -> pd.DataFrame:
    """Return the leads and the lags, with one simultaneous band.

    They come from two fits, whose errors are taken as independent. By the inequality of Šidák,
    that can only widen the band.
    """
    scores = [
        abs(simulate_errors(part.covariance, part.effects, seed))
        / part.covariance.diagonal() ** 0.5
        for seed, part in enumerate(parts)
    ]
    critical_value = float(np.quantile(np.hstack(scores).max(axis=1), level))

    def tabulate_part(part: EventEffects) -> pd.DataFrame:
        pointwise = part.effects.compute_quantile((1 + level) / 2)
        lower, upper = part.effects.compute_bounds(pointwise)
        band = part.effects.compute_bounds(max(critical_value, pointwise))
        columns = {"event_time": part.event_times, "units": part.unit_counts}
        columns |= {"effect": part.effects.mean, "lower": lower, "upper": upper}
        return pd.DataFrame(
            columns | {"simultaneous_lower": band[0], "simultaneous_upper": band[1]}
        )

    return pd.concat(map(tabulate_part, parts), ignore_index=True)


def build_pre_trend_test(leads: EventEffects) -> PreTrendTest:
    """Implement `Study.test_pre_trends`."""
    statistic, p_value = run_pre_trend_test(leads.effects, leads.covariance, leads.horizons)
    return PreTrendTest(p_value, statistic, tuple(leads.event_times.tolist()))
