"""The two estimators of what each anomaly would have earned without its event."""

from typing import NamedTuple, cast

import numpy as np
import pandas as pd

from vbjax.applications.publication.design import (
    MIN_UNTREATED_YEARS,
    EventDesign,
    compute_yearly_means,
)
from vbjax.applications.publication.pooling import EffectPooler
from vbjax.causal.contrasts import Contrasts
from vbjax.causal.panel_checks import MIN_SERIES_PRE_PERIODS
from vbjax.causal.predictive import CounterfactualDistribution
from vbjax.causal.tvp_control.model import TVPControl
from vbjax.data import PanelData
from vbjax.dataframe.fitting import fit_in_float64
from vbjax.dataframe.input.calendar import format_times
from vbjax.models.factors.imputation import FactorImputation

MAX_HISTORY_YEARS = 30  # for TVPControl


class SignalEffects(NamedTuple):
    """One method's estimates. Entries that are not estimated are NaN.

    Attributes
    ----------
    differences
        The observed minus the counterfactual return, by year and signal.
    average_effects, standard_errors
        Each signal's average effect, and its standard error.
    covariate
        The variable whose estimated effect was subtracted from the returns, if any.
    """

    differences: np.ndarray
    average_effects: np.ndarray
    standard_errors: np.ndarray
    covariate: np.ndarray | None = None

    def build_pooler(self, design: EventDesign, level: float) -> EffectPooler:
        """Return the pooler whose residuals are the untreated `differences`."""
        return EffectPooler(np.where(design.untreated_mask, self.differences, np.nan), level)


def estimate_by_factors(design: EventDesign, model: FactorImputation) -> tuple[SignalEffects, int]:
    """Fit `model` once, to every untreated month. Also return its number of factors."""
    returns = design.anomalies.returns
    year_indices = design.yearly_returns.index.get_indexer(returns.index.year)
    sample = returns.where((design.untreated_mask | design.treated_mask)[year_indices])
    month_mask = sample.notna().any(axis=1).to_numpy()
    signal_mask = design.untreated_mask.any(axis=0)
    data = PanelData(
        sample.to_numpy()[month_mask][:, signal_mask],
        design.treated_mask[year_indices][month_mask][:, signal_mask],
    )
    months = returns.index[month_mask]
    names = returns.columns[signal_mask]
    labels = {"time": format_times(months), "unit": names, "other": names}
    posterior = fit_in_float64(model, data, labels).posterior

    monthly_differences = pd.DataFrame(data.Y - posterior["common"].mean, months, names)
    differences = compute_yearly_means(monthly_differences).reindex_like(design.yearly_returns)
    estimates = np.full((2, len(signal_mask)), np.nan)
    estimates[:, signal_mask] = posterior["average_effect"].mean, posterior["average_effect"].sd
    average_effects, standard_errors = np.where(design.treated_mask.any(axis=0), estimates, np.nan)
    effects = SignalEffects(differences.to_numpy(), average_effects, standard_errors)
    return effects, posterior["factors"].mean.shape[1]


def _select_window(
    design: EventDesign, cohort_cells: np.ndarray, event_year: int, min_controls: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of a cohort's years and donors.

    Donors are untreated to the end of the window, and have a return in every year of it. A shorter
    window has more, so this is the longest with `min_controls` donors, or else the shortest.
    """
    years = design.yearly_returns.index.to_numpy()
    observed = design.yearly_returns.notna().to_numpy()
    first_year, last_year = years[cohort_cells.any(axis=1)][[0, -1]]
    earliest_start = max(first_year, event_year - MAX_HISTORY_YEARS + 1)
    latest_start = event_year - MIN_UNTREATED_YEARS + 1
    for start in range(earliest_start, latest_start + 1):
        window = (years >= start) & (years <= last_year)
        donors = (design.event_years.to_numpy() >= last_year) & observed[window].all(axis=0)
        if donors.sum() >= min_controls:
            break
    return window, donors


def estimate_by_tvp_control(
    design: EventDesign, min_controls: int, selection_premium: float
) -> SignalEffects:
    """Fit `TVPControl` to the yearly means of each cohort of signals with the same event year.

    Its donors stay unpublished for the whole horizon, so most of them are still in sample when the
    cohort no longer is. In-sample returns are therefore taken net of `selection_premium`.
    """
    Y = design.yearly_returns.to_numpy() - selection_premium * design.in_sample
    years = design.yearly_returns.index.to_numpy()
    event_years = design.event_years.to_numpy()
    differences = np.full_like(Y, np.nan)
    average_effects, standard_errors = np.full((2, len(event_years)), np.nan)
    is_estimable = design.treated_mask.any(axis=0)
    for event_year in np.unique(event_years[is_estimable]):
        cohort = is_estimable & (event_years == event_year)
        cohort_cells = (design.untreated_mask | design.treated_mask) & cohort
        window, donors = _select_window(design, cohort_cells, event_year, min_controls)
        cohort &= design.untreated_mask[window].sum(axis=0) >= MIN_SERIES_PRE_PERIODS
        if not (cohort.any() and donors.any()):
            continue
        outcomes = np.where(cohort_cells | donors, Y, np.nan)[window]
        treated = (years[window, None] > event_year) & cohort
        units = cohort | donors
        data = PanelData(outcomes[:, units], treated[:, units])
        labels = {"time": years[window], "unit": design.yearly_returns.columns[units]}
        posterior = fit_in_float64(TVPControl(), data, labels).posterior
        counterfactual = posterior["counterfactual"].mean[:, cohort[units]]
        differences[np.ix_(window, cohort)] = outcomes[:, cohort] - counterfactual
        joint = cast(CounterfactualDistribution, posterior.joint)
        unit_effects = Contrasts(joint, is_log=False).average_by_unit(
            np.asarray(joint.effect_weights)
        )
        average_effects[cohort] = unit_effects.mean
        standard_errors[cohort] = unit_effects.standard_error
    return SignalEffects(differences, average_effects, standard_errors, design.in_sample)
