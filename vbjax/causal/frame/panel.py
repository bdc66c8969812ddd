"""A panel's arrays with the labels of their axes, and the changes that a study makes to it."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vbjax.causal.estimators.predictors import Span
from vbjax.data import PanelData
from vbjax.dataframe.input.calendar import format_times
from vbjax.dataframe.input.time_index import TimeIndex
from vbjax.errors import InputError
from vbjax.typing import Array
from vbjax.validation import Labels

CELL_FIELDS = ("Y", "treated", "valid", "X", "traits", "unit_weights")


class LabelledPanel(NamedTuple):
    """A panel's arrays, and the labels of their axes.

    A period in which no unit has an outcome is missing, and has no row.

    Attributes
    ----------
    data
        If `data.is_log`, it holds the logarithms of the table's outcomes.
    period_numbers
        Each row's periods since the first, including the missing ones.
    trimmed_count
        The table's periods before the first row or after the last, which have no outcome.
    outcome_is_log
        Whether the table's outcome is itself a logarithm.
    clusters
        Each unit's cluster, as a number, if there are clusters.
    control_scales
        For a wide table, the factor by which each series was multiplied to match the outcome.
    options
        The columns that `unit_weights=` and `cluster=` named, for the summary.
    excluded, notes
        The reason for each unit that is left out; and sentences on any rows that are.
    """

    data: PanelData
    time_index: TimeIndex
    period_numbers: np.ndarray
    units: pd.Index
    outcome: str
    covariates: list[str]
    trimmed_count: int = 0
    outcome_is_log: bool = False
    clusters: np.ndarray | None = None
    control_scales: np.ndarray | None = None
    options: Mapping[str, str] = {}
    excluded: Mapping[Hashable, str] = {}
    notes: tuple[str, ...] = ()

    @property
    def times(self) -> pd.Index:
        """The time of each row."""
        return self.time_index.values

    @property
    def treated_units(self) -> pd.Index:
        """The units that are ever treated."""
        return self.units[self.data.treated.any(axis=0)]

    @property
    def used_units(self) -> np.ndarray:
        """The mask of the units that are treated, or that `data.donors` allows as controls."""
        pool = True if self.data.donors is None else self.data.donors
        return np.asarray(self.data.treated.any(axis=0) | pool)

    @property
    def missing_count(self) -> int:
        """The number of periods that have no row."""
        return int(np.ptp(self.period_numbers)) + 1 - len(self.times) + self.trimmed_count

    @property
    def modelled_outcome(self) -> str:
        """The name of the values in `data.Y`."""
        return f"log {self.outcome}" if self.data.is_log else self.outcome

    @property
    def labels(self) -> Labels:
        """The axis labels for error messages."""
        return {
            "time": format_times(self.times),
            "unit": list(self.units),
            "covariate": self.covariates,
        }

    @property
    def seasonal_periods(self) -> tuple[float, ...]:
        """The lengths of the calendar's cycles that the panel spans twice."""
        return self.time_index.calendar.find_seasonal_cycles(self.times)[1]

    def find_rows(self, span: Span) -> Span:
        """Return the first and last row index between the two dates of `span`."""
        first, last = span
        start = self.time_index.find_start(first, "span")
        stop = self.time_index.find_stop(last, "span")
        if start >= stop:
            raise InputError(f"The panel has no period from {first!r} to {last!r}.")
        return start, stop - 1

    def weigh_cells(self, cells: Array) -> np.ndarray:
        """Return the unit weights in `cells` and zero elsewhere, as (treated, time)."""
        weights = 1.0 if self.data.unit_weights is None else self.data.unit_weights
        return np.where(cells, weights, 0).T[self.data.treated.any(axis=0)]

    def replace_arrays(self, **arrays: Any) -> "LabelledPanel":
        """Return the panel with these arguments of `PanelData`."""
        names = (*CELL_FIELDS, "period_numbers", "donors", "is_log")
        current = {name: getattr(self.data, name) for name in names}
        return self._replace(data=PanelData(**current | arrays))

    def select_rows(self, rows: slice | np.ndarray) -> "LabelledPanel":
        """Return the rows that a slice or a mask selects."""
        arrays = _take_arrays(self.data, (*CELL_FIELDS, "period_numbers"), rows)
        return self.replace_arrays(**arrays)._replace(
            time_index=self.time_index[rows], period_numbers=self.period_numbers[rows]
        )

    def select_units(self, mask: np.ndarray) -> "LabelledPanel":
        """Return the units in `mask`."""
        arrays = _take_arrays(self.data, CELL_FIELDS, np.s_[:, mask])
        panel = self.replace_arrays(**arrays, **_take_arrays(self.data, ("donors",), mask))
        labels = _take_arrays(self, ("units", "clusters", "control_scales"), mask)
        return panel._replace(**labels)

    def backdate_treatment(self, start: Hashable) -> "LabelledPanel":
        """Return the pre-treatment periods, with every treated unit treated from `start`."""
        treated = self.data.treated
        stop = int(treated.any(axis=1).argmax())
        post_treatment = np.arange(stop) >= self.time_index.find_start(start)
        if not post_treatment.any():
            raise InputError(
                "A placebo must start before the real treatment does, in "
                f"{self.time_index.format(stop)}."
            )
        earlier = self.select_rows(slice(stop))._replace(trimmed_count=0)
        return earlier.replace_arrays(treated=np.outer(post_treatment, treated.any(axis=0)))


def _take_arrays(source: object, names: tuple[str, ...], index: Any) -> dict[str, Any]:
    """Index each of these attributes of `source`, unless it is None."""
    arrays = {name: getattr(source, name) for name in names}
    return {name: array[index] for name, array in arrays.items() if array is not None}
