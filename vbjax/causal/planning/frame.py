"""The dataframe entry points for planning: `vb.analyze_power` and `vb.select_test_units`."""

from collections.abc import Hashable, Sequence
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from vbjax.backend.conversion import as_required_array
from vbjax.causal.api import resolve_estimator
from vbjax.causal.base import AbstractCounterfactualEstimator
from vbjax.causal.fixed_effects import interpolate_missing
from vbjax.causal.frame.panel import LabelledPanel
from vbjax.causal.frame.preparation import warn_of_exclusions
from vbjax.causal.frame.reading import PanelArguments, read_panel
from vbjax.causal.frame.treatment import find_units
from vbjax.causal.planning import screening
from vbjax.causal.planning.result import PowerAnalysis, UnitSelection, build_power_analysis
from vbjax.causal.planning.trials import Planner
from vbjax.causal.result.effects import require_power
from vbjax.dataframe.input.names import to_list
from vbjax.errors import InputError
from vbjax.inference.model import AbstractModel
from vbjax.typing import Array
from vbjax.validation import Check, enforce_checks, is_not_finite, require_count, require_level

MAX_DURATION_COUNT = 100
MAX_SELECTION_UNITS = 5000
MAX_MEMBER_COUNT = 100
MAX_SHORTLIST = 10_000
MIN_TRAINING_PERIODS = 3


def _read_untreated_panel(
    data: Any, arguments: PanelArguments, start: Hashable | None, durations: Sequence[Any]
) -> LabelledPanel:
    """Return the periods before `start`, which must be enough for a trial of every duration."""
    panel = read_panel(data, arguments, None)
    if start is not None:
        panel = panel.select_rows(slice(max(panel.time_index.find_start(start), 1)))
    for duration in durations:
        require_count("A duration", duration, np.iinfo(np.int32).max)
        if duration + MIN_TRAINING_PERIODS > len(panel.times):
            raise InputError(
                f"A duration of {duration} needs {duration + MIN_TRAINING_PERIODS} pre-treatment "
                f"periods, but the table has {len(panel.times)}."
            )
    return panel


def _build_planner(
    estimator: AbstractCounterfactualEstimator, panel: LabelledPanel, power: float, level: float
) -> Planner:
    require_power(power)
    require_level(level)
    return Planner(estimator, panel, power, level)


def analyze_power(
    data: Any,
    outcome: Hashable,
    unit: Hashable | None = None,
    time: Hashable | None = None,
    *,
    treated: Hashable | Sequence[Hashable] | None = None,
    durations: int | Sequence[int],
    lifts: ArrayLike | None = None,
    power: float = 0.8,
    start: Hashable | None = None,
    donors: Hashable | Sequence[Hashable] | None = None,
    covariates: Hashable | Sequence[Hashable] = (),
    transform: str | None = None,
    method: AbstractModel | None = None,
    level: float = 0.9,
) -> PowerAnalysis:
    """Estimate the power of a planned experiment, and its detectable effect, by duration.

    The units are treated as placebos in the last few windows of each duration. The power is that of
    the interval of `vb.counterfactual` for the average effect.

    Parameters
    ----------
    data : pandas or polars DataFrame
        A long or a wide table of untreated outcomes.
    outcome, unit, time : str
        The columns, as in `vb.counterfactual`.
    treated : label or list of labels, optional
        The units to treat. In a wide table, it is the outcome column.
    durations : int or list of int
        The lengths of the experiment, in periods.
    lifts : array_like, optional
        The relative effects at which to report the power, such as 0.05. By default, a grid.
    power : float, default 0.8
        The power at which an effect is detectable; at least 0.5 and below 1.
    start : period label, optional
        The first period of the real experiment, if `data` has it. Only earlier rows are used.
    donors, covariates, transform, method, level : optional
        As in `vb.counterfactual`.

    Returns
    -------
    PowerAnalysis
        The detectable effects in `table`, the power in `curve`, a summary and a plot.

    Examples
    --------
    >>> import vbjax as vb
    >>> panel = vb.datasets.prop99()
    >>> analysis = vb.analyze_power(
    ...     panel, "cigsale", "state", "year", treated="Texas", durations=[2, 5], start=1989
    ... )
    >>> analysis.table["duration"].tolist()
    [2, 5]
    """
    estimator = resolve_estimator(method)
    durations = to_list(durations)
    require_count("The number of durations", len(durations), MAX_DURATION_COUNT)
    if (unit is None) != (treated is None):
        raise InputError("A long table needs unit= and treated=, and a wide table takes neither.")
    if lifts is not None:
        lifts = np.ravel(as_required_array(lifts, "lifts"))
        is_invalid = not len(lifts) or (is_not_finite(lifts) | (lifts <= -1)).any()
        enforce_checks([Check(is_invalid, "lifts must be finite and above -1, such as 0.05.")])
    arguments = PanelArguments(
        outcome, unit, time, covariates, estimator.trait_names, donors, transform=transform
    )
    panel = _read_untreated_panel(data, arguments, start, durations)
    members = find_units(panel.units, panel.units[:1] if unit is None else treated, "treated", unit)
    planner = _build_planner(estimator, panel, power, level)
    trials = [planner.run_trials(members, duration) for duration in sorted(set(durations))]
    warn_of_exclusions(trials[0].panel)
    return build_power_analysis(planner, trials, lifts)


def _screen_sets(
    panel: LabelledPanel, candidates: np.ndarray, unit_count: int, duration: int, is_relative: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return sets of `candidates` and their screening errors, best first."""
    data = panel.data
    Y, sizes = np.exp(data.Y) if data.is_log else data.Y, np.ones(len(panel.units))
    if is_relative:
        sizes = np.nanmean(Y, axis=0) + np.finfo(float).tiny
    Y = np.asarray(interpolate_missing(cast(Array, Y / sizes), data.observed, data.periods))
    return screening.search_sets(
        screening.compute_precision(Y, duration), sizes, candidates, unit_count
    )


def select_test_units(
    data: Any,
    outcome: Hashable,
    unit: Hashable,
    time: Hashable,
    *,
    unit_count: int,
    duration: int,
    candidates: Sequence[Hashable] | None = None,
    shortlist: int = 20,
    power: float = 0.8,
    start: Hashable | None = None,
    covariates: Hashable | Sequence[Hashable] = (),
    transform: str | None = None,
    method: AbstractModel | None = None,
    level: float = 0.9,
) -> UnitSelection:
    """Rank sets of units to treat by the smallest effect that an experiment could detect.

    A regression in closed form screens the sets, and `method` analyses the power of the best. They
    are ranked by relative effects, or by absolute ones if any outcome is negative.

    Parameters
    ----------
    data : pandas or polars DataFrame
        A long table of untreated outcomes, with at most 5,000 units.
    outcome, unit, time : str
        The columns, as in `vb.counterfactual`.
    unit_count : int
        The number of units to treat, up to 100. If the sets are too many to score, a beam search
        adds one unit at a time.
    duration : int
        The length of the experiment, in periods.
    candidates : list, optional
        The units that may be treated. By default, all that vary and have an outcome in most periods
        and in the last one. Every unit outside a set is its donor.
    shortlist : int, default 20
        The number of sets that `method` analyses.
    power : float, default 0.8
        The power at which an effect is detectable; at least 0.5 and below 1.
    start : period label, optional
        The first period of the real experiment, if `data` has it. Only earlier rows are used.
    covariates, transform, method, level : optional
        As in `vb.counterfactual`.

    Returns
    -------
    UnitSelection
        The ranked sets in `table`, the `best` one, a summary and a plot.

    Examples
    --------
    >>> import vbjax as vb
    >>> panel = vb.datasets.prop99().query("year < 1989")
    >>> selection = vb.select_test_units(
    ...     panel, "cigsale", "state", "year", unit_count=2, duration=3, shortlist=3
    ... )
    >>> len(selection.table), len(selection.best)
    (741, 2)
    """
    estimator = resolve_estimator(method)
    require_count("shortlist", shortlist, MAX_SHORTLIST)
    if unit is None:
        raise InputError("Selecting units needs a long table. Name its column of units in unit=.")
    arguments = PanelArguments(
        outcome, unit, time, covariates, estimator.trait_names, transform=transform
    )
    panel = _read_untreated_panel(data, arguments, start, [duration])
    panel = panel.select_units(np.asarray(panel.data.observed.any(axis=0)))
    require_count("The number of units", len(panel.units), MAX_SELECTION_UNITS, min_value=2)
    planner = _build_planner(estimator, panel, power, level)
    is_candidate = planner.find_candidates(duration)
    if candidates is not None:
        is_candidate &= find_units(panel.units, candidates, "candidates", unit)
    max_count = min(int(is_candidate.sum()), len(panel.units) - 1, MAX_MEMBER_COUNT)
    require_count("unit_count", unit_count, max_count)

    is_relative = panel.data.is_log or not (panel.data.Y < 0).any()
    sets, scores = _screen_sets(panel, is_candidate, unit_count, duration, is_relative)
    columns = np.arange(len(panel.units))
    trials = [
        planner.run_trials(np.isin(columns, members), duration) for members in sets[:shortlist]
    ]
    warn_of_exclusions(trials[0].panel)
    labels = np.fromiter(panel.units.tolist(), object, len(panel.units))
    table = pd.DataFrame({"units": list(map(tuple, labels[sets])), "screening_error": scores})
    table = table.join(pd.DataFrame(map(planner.describe_trials, trials)).drop(columns="duration"))
    criterion = "detectable_lift" if is_relative else "detectable_effect"
    table = table.sort_values(criterion, kind="stable")
    best = build_power_analysis(planner, [trials[table.index[0]]], None)
    return UnitSelection(table.reset_index(drop=True), best, criterion)
