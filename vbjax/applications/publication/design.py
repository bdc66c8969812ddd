"""The untreated and treated years of each signal, for one event: publication or its sample's end.

A signal is untreated from the start of its original sample to the end of the event's year, and is
then a control for the others. Events are dated by year, so effects are estimated by calendar year.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from vbjax.applications.publication.frame import Anomalies
from vbjax.errors import InputError

EVENT_COLUMNS = {"publication": "pub_year", "sample end": "sample_end"}
MIN_MONTHS_PER_YEAR = 6
MIN_UNTREATED_YEARS = 5
MIN_TREATED_SIGNALS = 3


class EventDesign(NamedTuple):
    """The sample for one event. Tables and masks have a row a year and a column a signal.

    Attributes
    ----------
    event_years
        The year of each signal's event.
    yearly_returns
        The mean monthly return.
    control_counts
        The minimum, over each year's months, of the number of untreated signals.
    used_years
        The years that have enough controls.
    untreated_mask, treated_mask
        The cells that are fitted, and the cells whose effects are estimated.
    """

    anomalies: Anomalies
    event_years: pd.Series
    yearly_returns: pd.DataFrame
    control_counts: pd.Series
    used_years: pd.Index
    untreated_mask: np.ndarray
    treated_mask: np.ndarray

    @property
    def event_time(self) -> np.ndarray:
        """The years since each signal's event; 1 is the first treated year."""
        return self.yearly_returns.index.to_numpy()[:, None] - self.event_years.to_numpy()

    @property
    def in_sample(self) -> np.ndarray:
        """1 in the years up to the end of each signal's original sample, and 0 after it."""
        end_years = self.anomalies[1]["sample_end"].to_numpy()
        return (self.yearly_returns.index.to_numpy()[:, None] <= end_years).astype(float)


def compute_yearly_means(monthly: pd.DataFrame) -> pd.DataFrame:
    """Return the mean of each calendar year; NaN if it has under `MIN_MONTHS_PER_YEAR` values."""
    groups = monthly.groupby(monthly.index.year.rename("year"))
    return groups.mean().where(groups.count() >= MIN_MONTHS_PER_YEAR)


def build_event_design(
    anomalies: Anomalies, event_column: str, horizon: int, min_controls: int
) -> EventDesign:
    """Return the design for the event in `event_column`, over years with `min_controls` or more."""
    returns, signal_years = anomalies
    event_years = signal_years[event_column]
    start_years = signal_years["sample_start"]
    is_control = returns.notna() & anomalies.build_month_mask(start_years, event_years)
    control_counts = is_control.sum(axis=1).groupby(returns.index.year.rename("year")).min()
    used_years = control_counts.index[control_counts >= min_controls]

    yearly_returns = compute_yearly_means(returns)
    years = yearly_returns.index.to_numpy()[:, None]
    event_time = years - event_years.to_numpy()
    observed = yearly_returns.notna().to_numpy() & np.isin(years, used_years)
    untreated = observed & (event_time <= 0) & (years >= start_years.to_numpy())
    has_history = untreated.sum(axis=0) >= MIN_UNTREATED_YEARS
    treated = observed & (event_time > 0) & (event_time <= horizon) & has_history
    if treated.any(axis=0).sum() < MIN_TREATED_SIGNALS:
        raise InputError(
            f"With events dated by {event_column}, fewer than {MIN_TREATED_SIGNALS} signals have "
            f"{MIN_UNTREATED_YEARS} untreated years and a treated year with at least "
            f"{min_controls} controls. Add signals, or lower least_controls."
        )
    return EventDesign(
        anomalies, event_years, yearly_returns, control_counts, used_years, untreated, treated
    )
