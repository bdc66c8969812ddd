"""Reading a long or a wide table as a labelled panel."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vbjax.causal.frame.panel import LabelledPanel
from vbjax.causal.frame.treatment import Treatment, TreatmentArguments, find_units, read_treatment
from vbjax.causal.panel_checks import require_panel_size
from vbjax.data import PanelData
from vbjax.dataframe.input.panels import LongPanel, read_long_panel, require_no_counter
from vbjax.dataframe.input.series import sort_by_time
from vbjax.dataframe.input.table import Table, read_table
from vbjax.dataframe.input.time_column import find_time_column
from vbjax.dataframe.input.totals import require_no_aggregate_unit
from vbjax.errors import InputError
from vbjax.validation import Check, enforce_checks, require_choice, require_flag


class PanelArguments(NamedTuple):
    """The arguments of `vb.counterfactual` that describe the table, other than the treatment.

    `traits` names the column behind each predictor of a synthetic control.
    """

    outcome: Hashable
    unit: Hashable | None
    time: Hashable | None
    covariates: Any = ()
    traits: Sequence[Hashable] = ()
    donors: Any = None
    unit_weights: Hashable | None = None
    cluster: Hashable | None = None
    transform: str | None = None
    outcome_is_log: bool = False

    def require_consistency(self) -> None:
        """Raise on invalid options, and on those that do not go together."""
        require_flag("outcome_is_log", self.outcome_is_log)
        if self.transform is not None:
            require_choice("transform", self.transform, ["log"])
            if self.outcome_is_log:
                raise InputError(
                    'transform="log" takes the logarithm of the outcome, but outcome_is_log=True '
                    "says that it is one already. Pass only one of them."
                )
        if self.unit is None and (self.cluster is not None or self.traits):
            raise InputError("cluster= and predictors need a long table. Name its unit= column.")


def _read_single_series(table: Table, outcome: Hashable, time: Hashable | None) -> LongPanel:
    """Return a wide table as the long panel of its outcome column."""
    time = find_time_column(table) if time is None else time
    series = sort_by_time(table, time, hint=" For a long table, name its unit= and time=.")
    units = pd.Index([outcome], tupleize_cols=False)
    return LongPanel(series.table, series.time_index, units, series.positions)


def _is_text(table: Table, name: Hashable) -> bool:
    """Return whether a column has no digit in any cell, as a column of remarks has none."""
    if table.is_stored_as_numbers(name):
        return False
    return not table.read_column(name).factorize()[1].astype(str).str.contains(r"\d").any()


def _append_controls(
    panel: LabelledPanel, source: LongPanel, arguments: PanelArguments, other_roles: list[Any]
) -> LabelledPanel:
    """Return the single series `panel` with the control columns of its wide table as donors."""
    table = source.table
    roles = [arguments.outcome, source.time_index.name, arguments.unit_weights, *other_roles]
    taken = [table.resolve_name(name) for name in roles if name is not None and name in table]
    excluded = dict(panel.excluded)
    if arguments.donors is None:
        names = table.list_variables(taken)
        excluded |= {name: "holds text" for name in names if _is_text(table, name)}
        names = [name for name in names if name not in excluded]
    else:
        names = list(dict.fromkeys(table.resolve_names(arguments.donors, "donors")))
        if reused := [name for name in names if name in taken]:
            raise InputError(f"donors= names {reused[0]!r}, which has another role in this call.")
    require_panel_size(len(panel.times), 1 + len(names))
    data = panel.data
    Y = np.column_stack([data.Y, table.read_numbers(names, source.describe_time)])
    if source.time_index.name is None and arguments.donors is None:
        require_no_counter(Y[:, 1:], pd.Index(names, tupleize_cols=False))

    def repeat_columns(values: Any) -> np.ndarray | None:
        return None if values is None else np.repeat(values, Y.shape[1], axis=1)

    return panel.replace_arrays(
        Y=Y,
        treated=np.pad(data.treated, ((0, 0), (0, len(names)))),
        X=repeat_columns(data.X),
        unit_weights=repeat_columns(data.unit_weights),
    )._replace(
        units=pd.Index([*panel.units, *names], tupleize_cols=False),
        control_scales=np.ones(Y.shape[1]),
        excluded=excluded,
    )


def _read_clusters(source: LongPanel, name: Hashable) -> np.ndarray:
    clusters, labels = source.read_unit_codes(name, "cluster", are_labels=True)
    if (clusters < 0).any():
        raise InputError(f"Column {name!r} has no cluster for '{source.units[clusters.argmin()]}'.")
    if len(labels) < 2:
        raise InputError(f"cluster= needs at least two clusters, but column {name!r} has one.")
    return clusters


def _take_logarithm(panel: LabelledPanel) -> LabelledPanel:
    """A control series of a wide table keeps its values unless they are all positive."""
    Y = panel.data.Y
    is_outcome = np.arange(Y.shape[1]) == 0
    if panel.control_scales is None:
        is_outcome = panel.used_units | ~panel.data.treated.any()
    message = (
        'transform="log" needs positive outcomes, but that of {unit} at {time} is not. Correct it, '
        "or fit the outcome without a transform."
    )
    enforce_checks([Check((Y <= 0) & is_outcome, message, ("time", "unit"))], panel.labels)
    logarithms = np.log(Y, out=np.array(Y), where=~(Y <= 0).any(axis=0))
    return panel.replace_arrays(Y=logarithms, is_log=True)


def _build_panel(
    source: LongPanel,
    Y: np.ndarray,
    period_numbers: np.ndarray,
    arguments: PanelArguments,
    covariates: list[Hashable],
    treatment: Treatment,
) -> LabelledPanel:
    def stack_columns(names: Sequence[Hashable]) -> np.ndarray | None:
        matrices = [source.read_matrix(name, "A predictor") for name in names]
        return np.stack(matrices, axis=2) if matrices else None

    unknown_count = int((treatment.is_unknown & ~np.isnan(Y)).sum())
    note = f"The outcomes of {unknown_count:,} rows with no treatment status are not used."
    weights, cluster, time_index = arguments.unit_weights, arguments.cluster, source.time_index
    options = {"Unit weights": weights, "Clustered by": cluster}
    return LabelledPanel(
        data=PanelData(
            np.where(treatment.is_unknown, np.nan, Y),
            treatment.mask,
            X=stack_columns(covariates),
            traits=stack_columns(arguments.traits),
            period_numbers=time_index.calendar.find_seasonal_cycles(time_index.values)[0],
            unit_weights=None if weights is None else source.read_matrix(weights, "unit_weights"),
        ),
        time_index=time_index,
        period_numbers=period_numbers,
        units=source.units,
        outcome=str(arguments.outcome),
        covariates=list(map(str, covariates)),
        outcome_is_log=arguments.outcome_is_log,
        clusters=None if cluster is None else _read_clusters(source, cluster),
        options={name: str(column) for name, column in options.items() if column is not None},
        excluded=treatment.undated,
        notes=(note,) if unknown_count else (),
    )


def read_panel(
    data: Any, arguments: PanelArguments, treatment_arguments: TreatmentArguments | None
) -> LabelledPanel:
    """Return the panel that the arguments describe. With no treatment, no cell is treated.

    The units that are `excluded`, or outside `donors`, remain in it until `prepare_panel`.
    """
    arguments.require_consistency()
    unit, is_wide = arguments.unit, arguments.unit is None
    if treatment_arguments is not None:
        treatment_arguments.require_one_form(is_wide)
    table = read_table(data)
    outcome = table.resolve_name(arguments.outcome, "outcome")
    arguments = arguments._replace(outcome=outcome)
    covariates = [] if arguments.covariates is None else arguments.covariates
    covariates = table.resolve_names(covariates, "covariates")
    if outcome in covariates:
        raise InputError(f"The outcome {outcome!r} cannot also be a covariate.")
    if is_wide:
        source = _read_single_series(table, outcome, arguments.time)
    else:
        source = read_long_panel(table, unit, arguments.time)
    require_panel_size(len(source.time_index), len(source.units))
    period_numbers = source.time_index.count_periods()
    Y = source.read_matrix(outcome, "outcome")
    has_outcome = ~np.isnan(Y).all(axis=1)
    if not has_outcome.any():
        raise InputError(f"The outcome {outcome!r} is missing in every row.")
    source = source.select_periods(has_outcome)

    if treatment_arguments is None:
        no_cells = np.zeros((len(source.time_index), len(source.units)), bool)
        treatment, treatment_columns = Treatment(no_cells, no_cells, {}), []
    else:
        treatment = read_treatment(source, treatment_arguments, unit)
        treatment_columns = [treatment_arguments.treatment, treatment_arguments.first_treated]
    row_numbers = period_numbers[has_outcome]
    panel = _build_panel(source, Y[has_outcome], row_numbers, arguments, covariates, treatment)
    panel = panel._replace(trimmed_count=int(period_numbers[-1] - np.ptp(row_numbers)))
    if is_wide:
        panel = _append_controls(panel, source, arguments, [*covariates, *treatment_columns])
    elif arguments.donors is not None:
        pool = find_units(panel.units, arguments.donors, "donors", unit)
        panel = panel.replace_arrays(donors=pool)
    is_donor = panel.used_units & ~panel.data.treated.any(axis=0)
    require_no_aggregate_unit(np.asarray(panel.data.Y), is_donor, panel.units)
    return panel if arguments.transform is None else _take_logarithm(panel)
