"""The usable part of a panel: its donor pool, and the units and periods that are left out."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from vbjax.causal.base import AbstractCounterfactualEstimator
from vbjax.causal.frame.panel import LabelledPanel
from vbjax.causal.panel_checks import generate_design_checks, is_without_controls
from vbjax.causal.treatment_assignment import find_controlled_periods, find_donor_pool
from vbjax.errors import InputError, warn_user
from vbjax.validation import Check, enforce_checks


def describe_exclusions(panel: LabelledPanel) -> str:
    """Return one paragraph that lists every unit that is left out, by reason, and any rows."""
    units_by_reason = defaultdict(list)
    for unit, reason in panel.excluded.items():
        units_by_reason[reason].append(f"'{unit}'")
    sentences = [
        f"{units[0]} {reason}." if len(units) == 1 else f"Each of {', '.join(units)} {reason}."
        for reason, units in units_by_reason.items()
    ]
    if count := len(panel.excluded):
        sentences.insert(0, f"{count:,} {'unit is' if count == 1 else 'units are'} left out.")
    return " ".join([*sentences, *panel.notes])


def warn_of_exclusions(panel: LabelledPanel) -> None:
    """Issue one warning if any unit or row is left out."""
    if message := describe_exclusions(panel):
        warn_user(message)


def _select_donor_pool(
    estimator: AbstractCounterfactualEstimator, panel: LabelledPanel
) -> LabelledPanel:
    """If the estimator's own pool is empty, the units that are treated later are the donors."""
    data = estimator.select_donor_pool(panel.data)
    if data.donors is None and not find_donor_pool(data).any():
        return panel.replace_arrays(donors=data.units)
    return panel._replace(data=data)


def _drop_uncontrolled_periods(panel: LabelledPanel) -> LabelledPanel:
    """Drop the rows in which no donor has an untreated outcome, if any treated row remains."""
    data = panel.data
    rows = np.asarray(find_controlled_periods(data))
    if rows.all() or is_without_controls(data) or not data.treated[rows].any():
        return panel
    first, last = (panel.time_index.format(row) for row in np.flatnonzero(~rows)[[0, -1]])
    count = (~rows).sum()
    periods = f"{first}" if count == 1 else f"{count:,} periods from {first} to {last}"
    note = f"No donor has an untreated outcome in {periods}, so those rows are left out."
    return panel.select_rows(rows)._replace(notes=(*panel.notes, note))


def _explain_failures(check: Check, panel: LabelledPanel) -> dict[Hashable, str]:
    """Return the message of a check from `generate_unit_checks` for each unit that fails it."""
    failed = np.atleast_2d(check.failed)
    columns = np.flatnonzero(failed.any(axis=0))
    times = panel.labels["time"] if len(columns) else []
    return {
        panel.units[column]: check.message.format(time=f"'{times[failed[:, column].argmax()]}'")
        for column in columns
    }


def _find_unusable_units(
    estimator: AbstractCounterfactualEstimator, panel: LabelledPanel
) -> dict[Hashable, str]:
    """Return the failures of the first check that has any, since they can cause later ones."""
    enforce_checks(generate_design_checks(panel.data), panel.labels)
    for check in estimator.generate_unit_checks(panel.data):
        if check.failed.any():
            return _explain_failures(check, panel)
    if panel.control_scales is None:
        return {}
    is_flat = ~(_compute_pre_treatment_moments(panel)[1] > 0) & ~panel.data.treated.any(axis=0)
    return _explain_failures(Check(is_flat, "is constant before treatment"), panel)


def _compute_pre_treatment_moments(panel: LabelledPanel) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the standard deviation of each column before the first treatment."""
    Y = np.ma.masked_invalid(panel.data.Y[: panel.data.treated.any(axis=1).argmax()])
    sd = np.where(Y.max(axis=0) > Y.min(axis=0), Y.std(axis=0), 0)
    return Y.mean(axis=0).filled(0), sd


def _match_controls(panel: LabelledPanel) -> LabelledPanel:
    """Give each control series of a wide table the outcome's pre-treatment mean and variance."""
    if panel.control_scales is None or len(panel.units) == 1:
        return panel
    mean, sd = _compute_pre_treatment_moments(panel)
    sd[0] = sd[0] or 1
    scales = sd[0] / sd
    Y = np.array(panel.data.Y)
    Y[:, 1:] = mean[0] + (Y[:, 1:] - mean[1:]) * scales[1:]
    return panel.replace_arrays(Y=Y)._replace(control_scales=panel.control_scales * scales)


def prepare_panel(
    estimator: AbstractCounterfactualEstimator, panel: LabelledPanel
) -> LabelledPanel:
    """Return the part of `panel` that `estimator` can use, with a record of what it left out."""
    needs_controls = not is_without_controls(panel.data)
    is_any_treated = panel.data.treated.any()
    while True:
        is_kept = panel.used_units & ~panel.units.isin(list(panel.excluded))
        panel = panel if is_kept.all() else panel.select_units(is_kept)
        # Losing the last donor must not turn the study into an interrupted time series.
        has_lost_controls = needs_controls and is_without_controls(panel.data)
        if has_lost_controls or (is_any_treated and not panel.data.treated.any()):
            raise InputError(f"No effect can be estimated. {describe_exclusions(panel)}")
        candidate = _drop_uncontrolled_periods(_select_donor_pool(estimator, panel))
        failures = _find_unusable_units(estimator, candidate)
        if not failures:
            return _match_controls(candidate)
        panel = panel._replace(excluded={**panel.excluded, **failures})
