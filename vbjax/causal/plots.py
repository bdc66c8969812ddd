"""Figures of counterfactual studies, drawn from tidy tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from vbjax.dataframe.plot_style import (
    BLACK,
    BLUE,
    GREY,
    ORANGE,
    create_figure,
    draw_band,
    set_time_ticks,
    to_axis_values,
)
from vbjax.dataframe.summary import format_percent

MAX_DONORS_SHOWN = 20
TREATED_STYLE: dict[str, Any] = {"color": BLUE, "zorder": 3}
PLACEBO_STYLE: dict[str, Any] = {"color": GREY, "linewidth": 0.6, "alpha": 0.5}


def _draw_zero_line(axes: Axes) -> None:
    axes.axhline(0, color=GREY, linewidth=0.7, zorder=1)


def _draw_adoption_line(axes: Axes, x: Any) -> Line2D:
    return axes.axvline(x, color=GREY, linewidth=1, linestyle=":")


def _shade_periods(axes: Axes, x: np.ndarray, mask: np.ndarray) -> PolyCollection:
    """Shade each period in `mask` up to the midpoints between it and its neighbours."""
    midpoints = x[:-1] + np.diff(x) / 2
    edges = np.concatenate([x[:1], np.repeat(midpoints, 2), x[-1:]])
    style: dict[str, Any] = {"color": ORANGE, "alpha": 0.12, "linewidth": 0, "zorder": 0}
    transform = axes.get_xaxis_transform()
    return axes.fill_between(edges, 0, 1, np.repeat(mask, 2), transform=transform, **style)


def _label_rows(axes: Axes, names: pd.Series) -> None:
    axes.set_yticks(range(len(names)), names.astype(str))
    axes.set_ylim(len(names) - 0.5, -0.5)


def plot_effects(
    effects: pd.DataFrame,
    band: Sequence[np.ndarray],
    cumulative: pd.DataFrame,
    exposure: np.ndarray,
    level: float,
    treated_label: str,
    outcome: str,
) -> Figure:
    """Plot the outcome and counterfactual (with `band`), the effect, and the cumulative effect.

    If the treatment ends, the periods in the mask `exposure` are shaded.
    """
    x = to_axis_values(effects["time"])
    pre_count = len(effects) - len(cumulative)
    with create_figure(7, 8.5) as figure:
        all_axes = figure.subplots(3, sharex=True, height_ratios=[3, 2, 2])
        outcome_axes, effect_axes, cumulative_axes = all_axes

        interval = draw_band(outcome_axes, x, *band)
        (predicted,) = outcome_axes.plot(x, effects["counterfactual"], color=BLUE, linestyle="--")
        (observed,) = outcome_axes.plot(x, effects["observed"], color=BLACK)
        outcome_axes.set(title=f"A. {treated_label} and its counterfactual", ylabel=outcome)

        draw_band(effect_axes, x, effects["lower"], effects["upper"])
        effect_axes.plot(x, effects["effect"], color=BLUE)
        effect_axes.set(title="B. Effect: observed minus counterfactual", ylabel=outcome)

        # The cumulative effect starts from zero in the last pre-treatment period.
        cumulative_x = x[pre_count - 1 :]
        total, lower, upper = (
            np.append(0, cumulative[name]) for name in ("effect", "lower", "upper")
        )
        draw_band(cumulative_axes, cumulative_x, lower, upper)
        cumulative_axes.plot(cumulative_x, total, color=BLUE)
        cumulative_axes.set(title="C. Cumulative effect", ylabel=outcome)

        _draw_zero_line(effect_axes)
        _draw_zero_line(cumulative_axes)
        adoption_lines = [_draw_adoption_line(axes, x[exposure.argmax()]) for axes in all_axes]
        set_time_ticks(cumulative_axes, x, 9)
        figure.align_ylabels()
        handles = {
            "Observed": observed,
            "Counterfactual": predicted,
            f"{format_percent(level)} interval": interval,
            "First treated period": adoption_lines[0],
        }
        if not exposure[exposure.argmax() :].all():
            del handles["First treated period"]
            for axes in all_axes:
                handles["Treated periods"] = _shade_periods(axes, x, exposure)
        figure.legend(handles.values(), handles, loc="outside lower center", ncols=4)
    return figure


def plot_event_study(table: pd.DataFrame, level: float, outcome: str) -> Figure:
    """Plot the average effect by event time, above the number of units that it averages."""
    x = table["event_time"].to_numpy()
    with create_figure(7, 4.8) as figure:
        effect_axes, count_axes = figure.subplots(2, sharex=True, height_ratios=[4, 1])
        handles: dict[str, Any] = {}
        percent = format_percent(level)
        # The leads and the lags come from two fits, so no line joins them.
        for name, color, rows in [("Lead, out of sample", ORANGE, x < 0), ("Effect", BLUE, x >= 0)]:
            part, style = table[rows], {"color": color}
            if len(part):
                band = part["simultaneous_lower"], part["simultaneous_upper"]
                effect_axes.vlines(x[rows], *band, linewidth=0.7, **style)
                effect_axes.vlines(
                    x[rows], part["lower"], part["upper"], linewidth=3, alpha=0.4, **style
                )
                (handles[name],) = effect_axes.plot(
                    x[rows], part["effect"], marker="o", markersize=3.5, linewidth=1, **style
                )
        handles[f"{percent} interval"] = Line2D([], [], color=GREY, linewidth=3, alpha=0.6)
        handles[f"{percent} simultaneous band"] = Line2D([], [], color=GREY, linewidth=0.7)
        effect_axes.set(title="Average effect by event time", ylabel=outcome, xmargin=0.03)
        _draw_zero_line(effect_axes)
        _draw_adoption_line(effect_axes, -0.5)
        figure.legend(handles.values(), handles, loc="outside lower center", ncols=4, fontsize=9)
        count_axes.bar(x, table["units"], color=GREY)
        count_axes.set(
            xlabel="Periods since treatment began", ylabel="Units", yticks=[0, table["units"].max()]
        )
        set_time_ticks(count_axes, x, 9)
        figure.align_ylabels()
    return figure


def plot_placebos(gaps: pd.DataFrame, outcome: str) -> Figure:
    """Plot each unit's outcome minus its counterfactual; by event time if adoption is staggered."""
    is_staggered = gaps["start"].nunique() > 1
    x = to_axis_values(gaps["event_time" if is_staggered else "time"])
    handles = {}
    with create_figure(7, 4.2) as figure:
        axes = figure.subplots()
        for (is_treated, *_), rows in gaps.groupby(["treated", "start", "unit"]).indices.items():
            style = TREATED_STYLE if is_treated else PLACEBO_STYLE
            (line,) = axes.plot(x[rows], gaps["gap"].iloc[rows], **style)
            handles["Treated" if is_treated else "Placebo"] = line
        _draw_zero_line(axes)
        adoption_x = x[gaps["event_time"].eq(0).argmax()]
        handles["First treated period"] = _draw_adoption_line(axes, adoption_x)
        axes.set(
            title="Observed minus counterfactual, with each donor treated in turn", ylabel=outcome
        )
        axes.set_xlabel("Periods since treatment began" if is_staggered else "")
        set_time_ticks(axes, x, 9)
        figure.legend(handles.values(), handles, loc="outside lower center", ncols=3)
    return figure


def plot_leave_one_out(table: pd.DataFrame, att: float, outcome: str) -> Figure:
    """Plot the average effect without each donor, against `att`, the effect with all donors."""
    shown = table.head(MAX_DONORS_SHOWN)
    rows = np.arange(len(shown))
    with create_figure(6.5, 1.6 + 0.24 * len(shown)) as figure:
        axes = figure.subplots()
        axes.axvline(att, color=GREY, linewidth=1, label="With all donors")
        axes.hlines(rows, att, shown["att"], color=BLUE, linewidth=0.8)
        axes.plot(shown["att"], rows, "o", color=BLUE, label="Without this donor")
        axes.set(title="Average effect with one donor left out", xlabel=outcome, xmargin=0.05)
        _label_rows(axes, shown["donor"])
        figure.legend(loc="outside lower center", ncols=2)
    return figure


def plot_ranking(table: pd.DataFrame, level: float, outcome: str) -> Figure:
    """Plot each estimator's placebo RMSE beside its estimate and interval."""
    rows = np.arange(len(table))
    with create_figure(9, 1.3 + 0.34 * len(table)) as figure:
        rmse_axes, effect_axes = figure.subplots(1, 2, sharey=True)
        rmse_axes.barh(rows, table["placebo_rmse"], height=0.6, color=GREY)
        rmse_axes.set(title="Placebo RMSE (lower is better)", xlabel=outcome)
        effect_axes.axvline(0, color=GREY, linewidth=0.7)
        effect_axes.hlines(rows, table["lower"], table["upper"], color=BLUE)
        effect_axes.plot(table["att"], rows, "o", color=BLUE)
        effect_axes.set(
            title=f"Average effect, with its {format_percent(level)} interval", xlabel=outcome
        )
        _label_rows(rmse_axes, table["method"])
    return figure
