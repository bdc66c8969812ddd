"""The spacing of a sorted sequence of times: how many periods lie between two of them."""

import enum
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd

from vbjax.errors import InputError

SECONDS_PER_DAY = 86_400
DAYS_PER_YEAR = 365.25
# Months and business days differ in length, so a step may be off by this fraction of a period.
STEP_TOLERANCE = 0.4
# Monthly dates may move by up to a week, as "last business day" and "first Friday" do.
MAX_DAY_OF_MONTH_RANGE = 7


class Unit(enum.Enum):
    """What a calendar measures its steps in."""

    NUMBER = enum.auto()
    MONTH = enum.auto()
    SECOND = enum.auto()


class Calendar(NamedTuple):
    """The length of one period, in `unit`. On a business calendar, absent days are holidays."""

    unit: Unit
    step: float
    is_business: bool = False

    def count_steps(self, times: pd.Index) -> np.ndarray:
        """Return the number of periods from each time to the next, or 0 if it is not whole."""
        if self.is_business:
            return np.ones(len(times) - 1, int)
        ratios = np.diff(_convert_to_ordinals(times, self.unit)) / self.step
        counts = ratios.round()
        is_whole = (abs(ratios - counts) <= STEP_TOLERANCE) & (ratios >= 1 / (1 + STEP_TOLERANCE))
        return np.where(is_whole, counts.clip(max=2**40), 0).astype(int)

    def find_seasonal_cycles(self, times: pd.Index) -> tuple[np.ndarray, tuple[float, ...]]:
        """Return each time's period number, and the cycles that `times` span twice, in periods.

        A holiday of a daily business calendar counts as a period, to keep the weekly phase.
        """
        numbers = np.append(0, self.count_steps(times).cumsum())
        if self.unit is Unit.NUMBER:
            return numbers, ()
        if self.unit is Unit.MONTH:
            cycles = [12 / self.step]
        elif not self.is_business:
            cycles = [days * SECONDS_PER_DAY / self.step for days in (1, 7, DAYS_PER_YEAR)]
        elif self.frequency == "D":
            days = _to_days(times)
            is_open = np.isin(np.arange(7), to_wall_clock(times).day_of_week)
            numbers = np.busday_count(days[0], days, is_open)
            open_count = int(is_open.sum())
            cycles = [open_count, open_count * DAYS_PER_YEAR / 7]
        else:
            cycles = []
        return numbers, tuple(float(cycle) for cycle in cycles if 2 <= cycle <= numbers[-1] / 2)

    def find_irregularity(self, times: pd.Index) -> str | None:
        """Describe why `times` are not a sample on this calendar, or return None if they are."""
        steps = self.count_steps(times)
        if (steps == 0).any():
            return f"the step {_describe_step(times, steps.argmin())} is not a whole period"
        if self.is_business:
            days = np.unique(_to_days(times))
            is_open = np.isin(np.arange(7), to_wall_clock(times).day_of_week)
            present_count, total = (
                len(days),
                np.busday_count(days[0], days[-1] + np.timedelta64(1, "D"), is_open),
            )
        else:
            present_count, total = len(times), steps.sum() + 1
        if total > 2 * present_count:
            longest = np.diff(_convert_to_ordinals(times, self.unit)).argmax()
            return f"most periods are absent, with a gap {_describe_step(times, longest)}"
        return None

    def require_regular(self, times: pd.Index, name: Hashable) -> None:
        """Raise unless `times`, from the column `name`, are a sample on this calendar."""
        if irregularity := self.find_irregularity(times):
            raise InputError(
                f"Column {name!r} is not evenly spaced: {irregularity}. Correct the dates or, if "
                "the periods are consecutive, number them 1, 2, 3, ... and pass that as time=."
            )

    def fill_gaps(self, times: pd.Index, steps: np.ndarray) -> pd.Index:
        """Insert the absent periods into `times`, given the result of `count_steps`."""
        absent = [
            self._advance(times[index], count, times)
            for index in np.flatnonzero(steps > 1)
            for count in range(1, steps[index])
        ]
        return times.append(pd.Index(absent, times.dtype)).sort_values() if absent else times

    def _advance(self, time: pd.Timestamp, count: int, times: pd.Index) -> pd.Timestamp:
        distance = count * self.step
        if isinstance(time, pd.Period):
            return pd.Period(self._advance(time.start_time, count, times), time.freq)
        if self.unit is Unit.NUMBER:
            return time + distance
        if self.unit is Unit.SECOND and self.step < SECONDS_PER_DAY:
            return time + pd.Timedelta(seconds=distance)
        if self.unit is Unit.SECOND:
            offset = pd.Timedelta(seconds=distance)
        elif isinstance(times, pd.DatetimeIndex) and times.is_month_end.all():
            offset = pd.offsets.MonthEnd(int(distance))
        else:
            offset = pd.DateOffset(months=int(distance))
        # Days and months follow the wall clock across a change of UTC offset.
        later = time.tz_localize(None) + offset
        return later.tz_localize(time.tz, ambiguous=True, nonexistent="shift_forward")

    @property
    def frequency(self) -> str | None:
        """The longest pandas period that fits in one step, or None if that is under a day."""
        if self.unit is Unit.MONTH:
            return "Y" if self.step >= 12 else "Q" if self.step >= 3 else "M"
        days = round(self.step / SECONDS_PER_DAY, 1)
        return "W" if days >= 7 else "D" if days >= 1 else None


def infer_calendar(times: pd.Index) -> Calendar:
    """Infer the calendar of sorted, distinct `times`. A period is their median step."""
    if not is_dated(times):
        return Calendar(Unit.NUMBER, _compute_median_step(times, Unit.NUMBER, 1))
    local_times = to_wall_clock(times)
    has_distinct_months = (np.diff(_convert_to_ordinals(times, Unit.MONTH)) > 0).all()
    if len(times) > 1 and has_distinct_months and np.ptp(local_times.day) <= MAX_DAY_OF_MONTH_RANGE:
        return Calendar(Unit.MONTH, _compute_median_step(times, Unit.MONTH, 1))
    calendar = Calendar(Unit.SECOND, _compute_median_step(times, Unit.SECOND, SECONDS_PER_DAY))
    spanned_day_count = int(np.ptp(_to_days(times)).astype(int)) + 1
    skips_a_weekday = local_times.day_of_week.nunique() < min(spanned_day_count, 7)
    return calendar._replace(is_business=skips_a_weekday and calendar.frequency != "W")


def is_dated(times: pd.Index) -> bool:
    """Return whether `times` are timestamps or periods, not numbers."""
    return isinstance(times, pd.DatetimeIndex | pd.PeriodIndex)


def to_wall_clock(times: pd.Index) -> pd.DatetimeIndex:
    """Return local times with no time zone. A period is represented by its start."""
    return times.start_time if isinstance(times, pd.PeriodIndex) else times.tz_localize(None)


def format_times(times: pd.Index | pd.Series) -> list[str]:
    """Format times for summaries and error messages."""
    return times.astype(str).tolist()


def _to_days(times: pd.Index) -> np.ndarray:
    return to_wall_clock(times).to_numpy("datetime64[D]")


def _convert_to_ordinals(times: pd.Index, unit: Unit) -> np.ndarray:
    if unit is Unit.NUMBER:
        return times.to_numpy()
    if unit is Unit.MONTH:
        return to_wall_clock(times).to_numpy("datetime64[M]").astype(int)
    instants = times.start_time if isinstance(times, pd.PeriodIndex) else times
    return (instants - instants[0]).total_seconds().to_numpy()


def _compute_median_step(times: pd.Index, unit: Unit, default: float) -> float:
    steps = np.diff(_convert_to_ordinals(times, unit))
    return np.quantile(steps, 0.5, method="lower").item() if len(steps) else default


def _describe_step(times: pd.Index, index: np.integer) -> str:
    return "between {} and {}".format(*format_times(times[index : index + 2]))
