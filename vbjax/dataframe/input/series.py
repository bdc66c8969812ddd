"""Reading a table that has one row for each period, in time order."""

import numbers
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vbjax.dataframe.input.calendar import Calendar, Unit, is_dated
from vbjax.dataframe.input.dates import Spelling
from vbjax.dataframe.input.table import Table
from vbjax.dataframe.input.time_column import find_time_column
from vbjax.dataframe.input.time_index import TimeIndex, read_time_index
from vbjax.errors import InputError


class TimeSeries(NamedTuple):
    """A table in time order.

    Attributes
    ----------
    time_index
        Every period, including the absent ones, which have no row. Its name is None if the table
        has no dates, and its values then number the rows.
    positions
        Each row's position in `time_index`.
    """

    table: Table
    time_index: TimeIndex
    positions: np.ndarray

    @property
    def absent_count(self) -> int:
        """The number of periods that have no row."""
        return len(self.time_index) - len(self.positions)

    def describe_row(self, row: int) -> str:
        """Locate a row of `table` by its time."""
        return f"at {self.time_index.format(self.positions[row])}"

    def truncate(self, period_count: int) -> "TimeSeries":
        """Return the first `period_count` periods."""
        rows = slice(np.searchsorted(self.positions, period_count))
        return TimeSeries(
            self.table.select_rows(rows), self.time_index[:period_count], self.positions[rows]
        )

    def expand(self, values: Any) -> Any:
        """Expand floats or a categorical from the rows to all periods, as missing where absent."""
        if not self.absent_count:
            return values
        rows = np.full(len(self.time_index), -1)
        rows[self.positions] = np.arange(len(self.positions))
        return pd.api.extensions.take(values, rows, allow_fill=True)


def sort_by_time(
    table: Table, time: Any, preferred: Spelling | None = None, *, hint: str = ""
) -> TimeSeries:
    """Order a table by the column `time`, or by row number if that is None, at any spacing.

    `hint` ends the message for a repeated date.
    """
    positions = np.arange(len(table))
    if time is None:
        return TimeSeries(table, _number_periods(table.rows), positions)
    index, ranks = read_time_index(table.read_column(time, "time"), preferred)
    if len(index) < len(table):
        raise InputError(
            f"Column {index.name!r} has {index.format(int(np.argmax(np.bincount(ranks) > 1)))} "
            f"more than once. Keep one row for each date.{hint}"
        )
    is_sorted = np.array_equal(ranks, positions)
    return TimeSeries(table if is_sorted else table.select_rows(ranks.argsort()), index, positions)


def read_time_series(data: Any, time: Any) -> TimeSeries:
    """Read an evenly spaced series, in which an absent date is a missing period."""
    table = Table(data)
    is_blank = table.find_blank_rows()
    nonblank_table = table.drop_rows(is_blank)
    if time is None:
        time = find_time_column(nonblank_table)
    if time is None:
        # With no dates the rows are the periods, so a blank one between two others is missing.
        rows = nonblank_table.rows
        index = _number_periods(pd.RangeIndex(rows[0], rows[-1] + 1))
        return TimeSeries(nonblank_table, index, np.asarray(rows - rows[0]))
    series = sort_by_time(_drop_undated_rows(table, is_blank, time), time)
    return TimeSeries(series.table, *series.time_index.fill_gaps())


def read_future(future: Any, sample: TimeIndex, max_period_count: int) -> TimeSeries:
    """Read the periods to forecast: a table, a count, or None for one period."""
    future = 1 if future is None else future
    is_count = isinstance(future, numbers.Integral) and not isinstance(future, bool)
    table = None if is_count else Table(future, "future, unless it is a number of periods,")
    period_count = future if table is None else len(table)
    if not 1 <= period_count <= max_period_count:
        raise InputError(
            f"A forecast is for 1 to {max_period_count:,} periods, not {period_count:,}."
        )
    if table is None:
        table = Table(pd.DataFrame(index=pd.RangeIndex(period_count)))
    has_time = sample.name is not None and sample.name in table.names
    time: Hashable | None = sample.name if has_time else find_time_column(table, sample.spelling)
    if time is not None:
        table = _drop_undated_rows(table, table.find_blank_rows(), time)
    series = sort_by_time(table, time, sample.spelling)
    if has_time or (is_dated(series.time_index.values) and is_dated(sample.values)):
        return TimeSeries(series.table, *sample.extend(series.time_index, max_period_count))
    return series._replace(time_index=_number_periods(pd.RangeIndex(1, len(table) + 1)))


def _drop_undated_rows(table: Table, is_blank: np.ndarray, time: Any) -> Table:
    """Drop the blank rows, except those that an unnamed index dates."""
    if is_blank.any():
        is_blank = is_blank & table.read_column(time, "time").values.isna().to_numpy()
    return table.drop_rows(is_blank)


def _number_periods(values: pd.Index) -> TimeIndex:
    return TimeIndex(None, values, Calendar(Unit.NUMBER, 1))
