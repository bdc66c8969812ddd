"""The time index that every model shares: order, spelling, spacing and the meaning of `start=`."""

import dataclasses
import datetime
import re
from collections.abc import Hashable
from typing import Any, Self

import numpy as np
import pandas as pd

from vbjax.dataframe.input.calendar import (
    Calendar,
    format_times,
    infer_calendar,
    is_dated,
    to_wall_clock,
)
from vbjax.dataframe.input.columns import Column, Kind
from vbjax.dataframe.input.dates import YEAR_PATTERN, ParsedTimes, Spelling, parse_times
from vbjax.errors import InputError, build_argument_error


@dataclasses.dataclass(frozen=True, eq=False)
class TimeIndex:
    """Sorted, distinct times from the column `name`: numbers, timestamps or periods."""

    name: Hashable
    values: pd.Index
    calendar: Calendar
    spelling: Spelling = dataclasses.field(default_factory=Spelling)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, selection: slice | np.ndarray) -> Self:
        return dataclasses.replace(self, values=self.values[selection])

    def format(self, position: int) -> str:
        """Format one time, as `format_times` formats all of them."""
        return format_times(self.values)[position]

    def describe_calendar(self, missing_count: int) -> dict[str, str]:
        """Return the lines of a summary that say how absent dates were treated."""
        facts = {}
        if self.calendar.is_business:
            facts["Calendar"] = "business days, so absent days are holidays"
        if missing_count:
            noun = "period" if missing_count == 1 else "periods"
            facts["Missing"] = f"{missing_count:,} {noun} with no data"
        return facts

    def count_periods(self) -> np.ndarray:
        """Return the number of periods from the first time to each. Raise if they are irregular."""
        self.calendar.require_regular(self.values, self.name)
        return np.append(0, self.calendar.count_steps(self.values).cumsum())

    def fill_gaps(self) -> tuple[Self, np.ndarray]:
        """Return the index with its absent periods inserted, and these times' positions in it."""
        positions = self.count_periods()
        values = self.calendar.fill_gaps(self.values, np.diff(positions))
        return dataclasses.replace(self, values=values), positions

    def find_start(self, date: Any, parameter: str = "start") -> int:
        """Return the position of the period that contains the start of `date`, or of the next one.

        If there is none, return the length of the index.
        """
        (_, period_ends), (first, _) = self._compare_spans(date, parameter)
        is_reached = np.asarray(period_ends >= first)
        return int(is_reached.argmax()) if is_reached.any() else len(self)

    def find_stop(self, date: Any, parameter: str = "end") -> int:
        """Return the number of periods up to the one that contains the end of `date`."""
        (period_starts, _), (_, last) = self._compare_spans(date, parameter)
        return int(np.flatnonzero(period_starts <= last).max(initial=-1)) + 1

    def _compare_spans(self, date: Any, parameter: str) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
        """Return the first and last instants of each period and of `date`, on a common scale."""
        parsed = self._parse_argument(date, parameter)
        value, times = parsed.times[0], self.values
        if not is_dated(times):
            if is_dated(parsed.times):
                if not all(re.fullmatch(YEAR_PATTERN, text) for text in format_times(times)):
                    raise InputError(
                        f"{parameter}={date!r} is a date, but the times are numbers like "
                        f"{times[0]}."
                    )
                value = value.year
            return (times, times), (value, value)

        if not is_dated(parsed.times):
            if value not in range(1000, 10_000):
                raise InputError(f"{parameter}={date!r} is not a date, but the times are dates.")
            value = pd.Period(year=int(value), freq="Y")
        elif parsed.frequency is not None:
            value = pd.Period(value, parsed.frequency)
        if isinstance(value, pd.Period):
            return self._get_spans(times), (value.start_time, value.end_time)
        if value.tz is not None and getattr(times, "tz", None) is not None:
            if self.calendar.frequency is None:
                times = times.tz_convert(value.tz)  # a wall clock repeats an hour each year
            value = value.tz_convert(times.tz)
        return self._get_spans(times), (value.tz_localize(None),) * 2

    def _get_spans(self, times: pd.Index) -> tuple[pd.Index, pd.Index]:
        """A timestamp stands for the day, week, month, quarter or year that contains it."""
        if isinstance(times, pd.DatetimeIndex):
            if self.calendar.frequency is None:
                starts = to_wall_clock(times)
                length = pd.Timedelta(seconds=self.calendar.step) - pd.Timedelta(microseconds=1)
                return starts, starts + length
            times = to_wall_clock(times).to_period(self.calendar.frequency)
        return times.start_time, times.end_time

    def _parse_argument(self, date: Any, parameter: str) -> ParsedTimes:
        if not pd.api.types.is_scalar(date) or pd.isna(date) or pd.api.types.is_bool(date):
            raise build_argument_error(parameter, f"one date, such as {self.format(-1)}", date)
        if isinstance(date, pd.Period):
            return ParsedTimes(pd.PeriodIndex([date]))
        if isinstance(date, datetime.datetime):
            return ParsedTimes(pd.DatetimeIndex([date]))
        if not is_dated(self.values) and pd.api.types.is_number(date) and np.isrealobj(date):
            return ParsedTimes(pd.Index([date]))
        try:
            return parse_times(pd.Index([str(date).strip()]), parameter, self.spelling)
        except InputError as error:
            raise InputError(
                f"{parameter}={date!r} cannot be read as one date. Spell it like {self.format(-1)}."
            ) from error

    def extend(self, future: "TimeIndex", max_period_count: int) -> tuple[Self, np.ndarray]:
        """Return every period after this index up to the last of `future`, and its positions."""
        times = future.values
        if isinstance(self.values, pd.PeriodIndex) and is_dated(times):
            times = to_wall_clock(times).to_period(self.values.freq)
        elif isinstance(self.values, pd.DatetimeIndex) and is_dated(times):
            if self.values.tz is not None and getattr(times, "tz", None) is not None:
                times = times.tz_convert(self.values.tz)
            else:
                times = to_wall_clock(times).tz_localize(self.values.tz, "NaT", "NaT")
        joined = self.values[-1:].append(times)
        if joined.dtype == object or not joined.is_monotonic_increasing or joined.has_duplicates:
            raise InputError(
                f"The future starts at {future.format(0)}. Its dates must follow the sample's "
                f"last, {self.format(-1)}, and be of the same kind."
            )
        steps = self.calendar.count_steps(joined)
        if not steps.all() or steps.sum() > max_period_count:
            index = int(steps.argmin()) if not steps.all() else -1
            raise InputError(
                f"The future date {future.format(index)} is not one of the {max_period_count:,} "
                f"periods that follow the sample's last, {self.format(-1)}."
            )
        values = self.calendar.fill_gaps(joined, steps)[1:]
        return dataclasses.replace(self, values=values), steps.cumsum() - 1


def read_time_index(
    column: Column, preferred: Spelling | None = None
) -> tuple[TimeIndex, np.ndarray]:
    """Return the index of a column's distinct times, and each row's position in it."""
    codes, values = column.factorize()
    column.require_complete("date")
    parsed = ParsedTimes(values)
    if column.kind is not Kind.DATE:
        parsed = parse_times(values, column.name, preferred)
    positions, times = pd.factorize(parsed.times, sort=True)
    index = TimeIndex(column.name, times.rename(None), infer_calendar(times), parsed.spelling)
    return index, positions[codes]
