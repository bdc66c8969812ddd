"""Reading a table of units and dates, long or wide, as matrices with periods in rows."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vbjax.data import PanelData
from vbjax.dataframe.input.calendar import format_times
from vbjax.dataframe.input.labels import read_labels
from vbjax.dataframe.input.numbers import parse_numbers
from vbjax.dataframe.input.series import sort_by_time
from vbjax.dataframe.input.table import Table, read_table
from vbjax.dataframe.input.time_column import find_time_column
from vbjax.dataframe.input.time_index import TimeIndex, read_time_index
from vbjax.dataframe.input.totals import require_no_aggregate_unit
from vbjax.errors import InputError
from vbjax.validation import Labels

MAX_CELL_COUNT = 200_000_000


class LongPanel(NamedTuple):
    """A long table. `cells` holds each row's flat position in a matrix of times by units."""

    table: Table
    time_index: TimeIndex
    units: pd.Index
    cells: np.ndarray

    def describe_row(self, row: int) -> str:
        """Locate a row of `table` by its unit and time."""
        period, unit = divmod(int(self.cells[row]), len(self.units))
        return f"for '{self.units[unit]}' at {self.time_index.format(period)}"

    def describe_time(self, row: int) -> str:
        """Locate a row of `table` by its time."""
        return f"at {self.time_index.format(int(self.cells[row]) // len(self.units))}"

    def select_periods(self, mask: np.ndarray) -> "LongPanel":
        """Return the panel with only the masked periods of `time_index`."""
        if mask.all():
            return self
        periods, units = np.divmod(self.cells, len(self.units))
        cells = (mask.cumsum() - 1)[periods] * len(self.units) + units
        rows = mask[periods]
        return LongPanel(
            self.table.select_rows(rows), self.time_index[mask], self.units, cells[rows]
        )

    def read_matrix(self, name: Any, parameter: str) -> np.ndarray:
        """Read a column of numbers, with NaN where it is empty or the row is absent."""
        column = self.table.read_column(name, parameter)
        return self._scatter(parse_numbers(column, self.describe_row))

    def read_treatment(self, name: Any, *, allow_missing: bool = False) -> np.ndarray:
        """Read a column of zeros and ones, with NaN where the row is absent.

        Given `allow_missing`, an empty cell is NaN too, unless the column has no zeros.
        """
        column = self.table.read_column(name, "treatment")
        flags = parse_numbers(column, self.describe_row)
        is_invalid = (flags != 0) & (flags != 1)
        if allow_missing and (flags == 0).any():
            is_invalid &= ~np.isnan(flags)
        if is_invalid.any():
            row = int(is_invalid.argmax())
            raise InputError(
                f"Column {column.name!r} holds {column.values.iloc[row]} {self.describe_row(row)}. "
                "The treatment must be 0 or 1, or a boolean, in every row."
            )
        return self._scatter(flags)

    def read_unit_codes(
        self, name: Any, parameter: str, *, are_labels: bool = False
    ) -> tuple[np.ndarray, pd.Index]:
        """Read a column with one value a unit: each unit's code, or -1 for none, and the values."""
        column = self.table.read_column(name, parameter)
        labels = read_labels(column) if are_labels else None
        codes, values = column.factorize() if labels is None else (labels.codes, labels.categories)
        units = self.cells % len(self.units)
        unit_codes = np.full(len(self.units), -1)
        np.maximum.at(unit_codes, units, codes)
        is_different = (codes >= 0) & (codes != unit_codes[units])
        if is_different.any():
            row = int(is_different.argmax())
            raise InputError(
                f"{parameter}= needs one value for each unit, but column {column.name!r} has both "
                f"'{values[codes[row]]}' and '{values[unit_codes[units[row]]]}' for "
                f"'{self.units[units[row]]}'."
            )
        return unit_codes, values

    def _scatter(self, values: np.ndarray) -> np.ndarray:
        matrix = np.full(len(self.time_index) * len(self.units), np.nan)
        matrix[self.cells] = values
        return matrix.reshape(len(self.time_index), -1)


def read_long_panel(table: Table, unit: Any, time: Any) -> LongPanel:
    """Index the rows of a table that has at most one for each unit and time."""
    unit_column, time_column = table.read_column(unit, "unit"), table.read_column(time, "time")
    if unit_column.name == time_column.name:
        raise InputError(f"unit and time must be different columns; both are {unit!r}.")
    labels = read_labels(unit_column)
    unit_column.require_complete("unit")
    index, periods = read_time_index(time_column)
    units = labels.categories
    if len(index) * len(units) > MAX_CELL_COUNT:
        raise InputError(
            f"The table has {len(index):,} dates and {len(units):,} units, which is over "
            f"{MAX_CELL_COUNT:,} cells. Check the columns {time!r} and {unit!r}."
        )
    panel = LongPanel(table, index, units, periods * len(units) + labels.codes)
    is_filled = np.zeros(len(index) * len(units), bool)
    is_filled[panel.cells] = True
    if np.count_nonzero(is_filled) < len(table):
        row = int(pd.Index(panel.cells).duplicated().argmax())
        raise InputError(
            f"The table has more than one row {panel.describe_row(row)}. Keep one row for each "
            f"{unit} and {time}."
        )
    return panel


def read_wide_panel(table: Table, columns: Any, time: Any) -> pd.DataFrame:
    """Read `columns`, or all but the dates if that is None, as numbers in time order."""
    series = sort_by_time(table, find_time_column(table) if time is None else time)
    if columns is None:
        names = table.list_variables([series.time_index.name])
    elif isinstance(columns, str) and columns not in table:
        names = table.resolve_names([name.strip(" `") for name in columns.split("+")], "formula")
    else:
        names = table.resolve_names(columns, "formula")
    if not names or len(set(names)) < len(names):
        raise InputError("List the columns of outcomes, each once.")
    Y = series.table.read_numbers(names, series.describe_row)
    return pd.DataFrame(
        Y, series.time_index.values, pd.Index(names, tupleize_cols=False), copy=False
    )


class LabelledPanel(NamedTuple):
    """A panel's arrays, and the labels of their axes."""

    data: PanelData
    times: pd.Index
    units: pd.Index

    @property
    def labels(self) -> Labels:
        """The labels that error messages use."""
        return {"time": format_times(self.times), "unit": self.units, "other": self.units}


def read_panel(
    data: Any, outcome: Any, time: Hashable | None, unit: Hashable | None, treatment: Any = None
) -> LabelledPanel:
    """Read a long table if `unit` is given, and otherwise a wide one. Any spacing is accepted."""
    table = read_table(data)
    if unit is None and treatment is None:
        frame = read_wide_panel(table, outcome, time)
        Y = frame.to_numpy()
        if outcome is None:
            require_no_counter(Y, frame.columns)
        return LabelledPanel(PanelData(Y), frame.index, frame.columns)
    if time is None or unit is None or outcome is None:
        raise InputError("A table in long form needs its outcome, unit= and time=.")
    panel = read_long_panel(table, unit, time)
    Y, treated = panel.read_matrix(outcome, "The outcome"), None
    if treatment is not None:
        treated = panel.read_treatment(treatment) == 1
        require_no_aggregate_unit(Y, ~treated.any(axis=0), panel.units)
    return LabelledPanel(PanelData(Y, treated), panel.time_index.values, panel.units)


def require_no_counter(Y: np.ndarray, names: pd.Index) -> None:
    """Raise on a column of years, yyyymm or row numbers, which would be fitted as a unit."""
    if len(Y) <= 12:
        return
    for index in np.flatnonzero((Y[:12] == Y[:12].round()).all(axis=0)):
        steps = np.diff(np.sort(Y[:, index]))
        if (steps >= 1).all() and np.mean(steps == 1) > 0.7:
            raise InputError(
                f"Column {names[index]!r} counts the rows, as dates do. Name it in time=, or "
                "drop it."
            )
