"""The result of `Study.placebos`: the in-space placebo test."""

__lazy_modules__ = ["matplotlib.figure", "vbjax.causal.plots"]

import dataclasses
from typing import final

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from vbjax.causal.frame.fitting import get_distribution
from vbjax.causal.frame.panel import LabelledPanel
from vbjax.causal.inference import placebo
from vbjax.causal.panel_checks import MAX_UNITS
from vbjax.causal.plots import plot_placebos
from vbjax.causal.result.effects import AbstractEffects
from vbjax.dataframe.summary import AbstractSummarized, Summary, format_number
from vbjax.errors import InputError
from vbjax.validation import require_count

RANDOM_GROUP_COUNT = 999
SUMMARY_TOP_COUNT = 5
MAX_SUMMARY_ROWS = 20
# The floor on an RMSPE, relative to the pooled placebo RMSE. It makes perfect fits tie, which
# would otherwise be ranked by their rounding errors.
MIN_RELATIVE_RMSPE = 1e-4


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Placebos(AbstractSummarized):
    """The treated units compared with each donor, treated in turn at each adoption date.

    Attributes
    ----------
    table : DataFrame
        For each treated unit and placebo: the average `effect`, `pre_rmspe`, `post_rmspe` and their
        `ratio`, in descending order of the ratio.
    gaps : DataFrame
        The same units' outcome minus counterfactual (`gap`) in every period.
    p_value : float
        The fraction of units whose ratio is at least the treated unit's, itself included. With
        several treated units, the fraction of random groups of donors.
    rmse : float
        The pooled post-treatment RMSE of the placebos.
    outcome : str
        The name of the outcome column.

    Examples
    --------
    >>> import vbjax as vb
    >>> panel = vb.datasets.prop99()
    >>> study = vb.counterfactual(
    ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.SyntheticControl()
    ... )
    >>> study.placebos().table["unit"].head(3).tolist()
    ['Missouri', 'Virginia', 'California']
    """

    table: pd.DataFrame
    gaps: pd.DataFrame
    p_value: float
    rmse: float
    outcome: str

    def summary(self) -> Summary:
        """Summarise the p-value, and the units with the largest ratios.

        Returns
        -------
        Summary
            Text, with `to_latex()` and `to_html()`.

        Examples
        --------
        >>> import vbjax as vb
        >>> panel = vb.datasets.prop99()
        >>> study = vb.counterfactual(
        ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.SyntheticControl()
        ... )
        >>> print(study.placebos().summary().splitlines()[0])
        Placebos in space
        """
        facts = {
            "Placebos": (~self.table["treated"]).sum(),
            "Placebo RMSE": format_number(self.rmse),
            "p-value": f"{self.p_value:.3g} (by the ratio of RMSPE after to before)",
        }
        shown = self.table[self.table["treated"] | (self.table.index < SUMMARY_TOP_COUNT)]
        ranked = shown.set_axis(shown.index + 1)
        return Summary("Placebos in space", facts, ranked.head(MAX_SUMMARY_ROWS))

    def plot(self) -> Figure:
        """Plot the outcome minus the counterfactual, for the treated units and the placebos.

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> import vbjax as vb
        >>> panel = vb.datasets.prop99()
        >>> study = vb.counterfactual(
        ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.SyntheticControl()
        ... )
        >>> study.placebos().plot().axes[0].get_ylabel()
        'cigsale'
        """
        return plot_placebos(self.gaps, self.outcome)


def fit_placebos(study: AbstractEffects, max_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the placebo units' indices, and their errors as a (cohort, placebo, time) array."""
    require_count("most", max_count, MAX_UNITS, min_value=2)
    with jax.enable_x64(True):
        estimator, panel = study._prepare_refit(study.panel.data)
        first_cohort = panel.assignment.first_cohort
        eligible = placebo.find_eligible_donors(panel.untreated, first_cohort)
        if not eligible.any():
            raise InputError("Placebos need two donors that are observed in most periods.")
        units, _ = placebo.select_placebos(panel.Y, first_cohort, eligible, max_count)
        errors = get_distribution(study.fit).placebo_errors
        if errors is None or errors.shape[1] != len(units):
            errors = panel.scale * placebo.compute_placebo_errors(
                estimator, panel, units, across_processes=True, progress="Placebos"
            )
        return np.asarray(units), np.asarray(errors)


def compute_pooled_rmse(study: AbstractEffects, errors: np.ndarray) -> float:
    """Return the RMSE of the placebo `errors` over the treated periods."""
    mse = (errors**2).mean(axis=1)[study.assignment.cohort_index]
    return float(mse[study.assignment.unit_masks.exposure].mean() ** 0.5)


def _compute_p_value(treated_squares: np.ndarray, placebo_squares: np.ndarray) -> float:
    """Return the permutation p-value of the ratio of post- to pre-treatment squared errors.

    The arguments are sums of squares with shapes (2, treated) and (2, treated, placebo). The first
    axis is before and after treatment.
    """
    _, treated_count, placebo_count = placebo_squares.shape
    if treated_count == 1:
        groups = np.arange(placebo_count)[:, None]
    else:
        orders = np.tile(np.arange(placebo_count), (RANDOM_GROUP_COUNT, 1))
        groups = np.random.default_rng(0).permuted(orders, axis=1)[:, :treated_count]
    treated_pre, treated_post = treated_squares.sum(axis=1)
    group_pre, group_post = placebo_squares[:, np.arange(treated_count), groups].sum(axis=2)
    is_as_extreme = group_post * treated_pre >= treated_post * group_pre
    return float((1 + is_as_extreme.sum()) / (1 + len(groups)))


def _tabulate_paths(
    panel: LabelledPanel, labels: pd.DataFrame, paths: np.ndarray, start_rows: np.ndarray
) -> pd.DataFrame:
    """Return `paths` in long format, with one row for each row of `labels` and each period."""
    period_count = len(panel.times)
    table = labels.loc[labels.index.repeat(period_count)].reset_index(drop=True)
    event_times = panel.period_numbers - panel.period_numbers[start_rows, None]
    return table.assign(
        time=panel.times[np.tile(np.arange(period_count), len(paths))],
        event_time=event_times.ravel(),
        gap=paths.ravel(),
    )


def run_placebo_test(study: AbstractEffects, max_count: int) -> Placebos:
    """Implement `Study.placebos`."""
    panel, assignment = study.panel, study.assignment
    treated_units = assignment.unit_masks.unit
    treated_count = len(treated_units)
    units, errors = fit_placebos(study, max_count)
    cohort_count, placebo_count, _ = errors.shape
    if placebo_count <= treated_count:
        raise InputError(
            f"A placebo test of {treated_count} treated units needs more placebos than that; "
            f"there are {placebo_count}, from {assignment.donors.sum()} donors."
        )

    # The rows are the treated units, followed by the placebos of each cohort.
    paths = np.vstack([study.gaps, *errors])
    unit_windows, cohort_windows = (
        np.stack([masks.pre_treatment, masks.exposure])
        for masks in (assignment.unit_masks, assignment.cohort_masks)
    )
    windows = np.hstack([unit_windows, np.repeat(cohort_windows, placebo_count, axis=1)])
    start_rows = windows[1].argmax(axis=1)
    labels = pd.DataFrame(
        {
            "unit": panel.units[np.append(treated_units, np.tile(units, cohort_count))],
            "start": panel.times[start_rows],
            "treated": np.arange(len(paths)) < treated_count,
        }
    )

    rmse = compute_pooled_rmse(study, errors)
    mspe = np.nanmean(np.where(windows, paths**2, np.nan), axis=2)
    mspe = np.maximum(mspe, (MIN_RELATIVE_RMSPE * rmse) ** 2)
    pre_rmspe, post_rmspe = mspe**0.5
    effect = np.nanmean(np.where(windows[1], paths, np.nan), axis=1)
    table = labels.assign(effect=effect, pre_rmspe=pre_rmspe, post_rmspe=post_rmspe)
    table["ratio"] = table["post_rmspe"] / table["pre_rmspe"]

    treated_squares, placebo_squares = np.split(mspe * windows.sum(axis=2), [treated_count], axis=1)
    placebo_squares = placebo_squares.reshape(2, cohort_count, -1)[:, assignment.cohort_index]
    return Placebos(
        table=table.sort_values("ratio", ascending=False, kind="stable", ignore_index=True),
        gaps=_tabulate_paths(panel, labels, paths, start_rows),
        p_value=_compute_p_value(treated_squares, placebo_squares),
        rmse=rmse,
        outcome=panel.modelled_outcome,
    )
