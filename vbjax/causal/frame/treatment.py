"""The treatment mask that the arguments of `vb.counterfactual` describe."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vbjax.dataframe.input.labels import match_labels
from vbjax.dataframe.input.names import normalize_text, suggest_name, to_list
from vbjax.dataframe.input.panels import LongPanel
from vbjax.dataframe.input.time_index import TimeIndex
from vbjax.errors import InputError


class TreatmentArguments(NamedTuple):
    """The arguments of `vb.counterfactual` that describe the treatment."""

    treatment: Hashable | None = None
    first_treated: Hashable | None = None
    treated: Any = None
    start: Hashable | None = None
    end: Hashable | None = None

    def require_one_form(self, is_wide: bool) -> None:
        """Raise unless the arguments give the treatment in exactly one way."""
        if is_wide and self.treated is not None:
            raise InputError(
                "With no unit=, the table is wide and the outcome column is the treated series. "
                "Drop treated=, or name the column of units in unit=."
            )
        has_dates = self.treated is not None or self.start is not None
        is_complete = self.start is not None and (is_wide or self.treated is not None)
        form_count = sum([self.treatment is not None, self.first_treated is not None, has_dates])
        if form_count != 1 or has_dates != is_complete:
            raise InputError(
                "Specify the treatment in exactly one way: treatment= a column of zeros and ones, "
                "first_treated= a column of adoption dates, or start= the first treated period "
                "together with treated= the units of a long table."
            )
        if self.treatment is not None and self.end is not None:
            raise InputError("end= does not go with treatment=. End it with zeros in that column.")


class Treatment(NamedTuple):
    """The treated cells, those whose status is unknown, and the units whose adoption date is."""

    mask: np.ndarray
    is_unknown: np.ndarray
    undated: dict[Hashable, str]


def find_units(units: pd.Index, requested: Any, parameter: str, column: Hashable) -> np.ndarray:
    """Return the mask of the `units` that the argument `parameter` names."""
    if isinstance(requested, Mapping):
        raise InputError(f"{parameter}= takes units, not a dict. For dates, use first_treated=.")
    names = list(map(normalize_text, to_list(requested)))
    positions = match_labels(names, units)
    if (positions < 0).any():
        name = names[positions.argmin()]
        raise InputError(f"Column {column!r} has no {name!r}. {suggest_name(name, units)}")
    return np.isin(np.arange(len(units)), positions)


def _read_status_column(panel: LongPanel, name: Hashable) -> Treatment:
    """A row that is absent, or whose status is empty, takes the previous row's status."""
    flags = panel.read_treatment(name, allow_missing=True)
    is_unknown = np.isnan(flags)
    mask = pd.DataFrame(flags).ffill().to_numpy() == 1
    is_adoption = mask & (mask.cumsum(axis=0) == 1)
    was_untreated = (flags == 0).cumsum(axis=0) > 0
    rows, columns = np.nonzero(is_adoption[1:] & is_unknown[:-1] & was_untreated[:-1])
    undated = {
        panel.units[column]: f"has no treatment status at '{panel.time_index.format(row)}', just "
        "before its first treated row, so its adoption date is unknown"
        for row, column in zip(rows, columns, strict=True)
    }
    return Treatment(mask, is_unknown, undated)


def _find_adoption_row(time_index: TimeIndex, date: Any, name: Hashable) -> int:
    """Return the first treated row, which is past the last if `date` is zero or infinite."""
    number = date if pd.api.types.is_number(date) else pd.to_numeric(str(date), errors="coerce")
    if number in (0, np.inf):
        return len(time_index)
    return time_index.find_start(int(number) if number % 1 == 0 else date, str(name))


def _read_adoption_rows(panel: LongPanel, name: Hashable) -> np.ndarray:
    """Return each unit's first treated row, from a column of dates."""
    codes, dates = panel.read_unit_codes(name, "first_treated")
    rows = [_find_adoption_row(panel.time_index, date, name) for date in dates.tolist()]
    return np.array([*rows, len(panel.time_index)])[codes]


def read_treatment(panel: LongPanel, arguments: TreatmentArguments, unit: Hashable) -> Treatment:
    """Return the treatment of `panel`, whose column of units is `unit`."""
    if arguments.treatment is not None:
        return _read_status_column(panel, arguments.treatment)
    time_index, row_count = panel.time_index, len(panel.time_index)
    if arguments.first_treated is not None:
        first_rows = _read_adoption_rows(panel, arguments.first_treated)
    else:
        first_row = time_index.find_start(arguments.start)
        if first_row == row_count:
            last = time_index.format(-1)
            raise InputError(f"start={arguments.start!r} is after the panel's last period, {last}.")
        treated = panel.units if arguments.treated is None else arguments.treated
        is_treated = find_units(panel.units, treated, "treated", unit)
        if not is_treated.any():
            raise InputError("treated= names no unit.")
        first_rows = np.where(is_treated, first_row, row_count)
    stop = row_count if arguments.end is None else time_index.find_stop(arguments.end)
    if ((first_rows >= stop) & (first_rows < row_count)).any():
        raise InputError(f"end={arguments.end!r} is before the treatment starts.")
    rows = np.arange(row_count)[:, None]
    mask = (rows >= first_rows) & (rows < stop)
    return Treatment(mask, np.zeros_like(mask), {})
