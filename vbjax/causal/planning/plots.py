"""Figures of a planned experiment."""

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from vbjax.dataframe.plot_style import BLUE, GREY, create_figure
from vbjax.dataframe.summary import format_percent

MAX_SETS_SHOWN = 20
MAX_LABEL_LENGTH = 45


def plot_power(table: pd.DataFrame, curve: pd.DataFrame, power: float, outcome: str) -> Figure:
    """Plot the power at each duration against the lift, beside the detectable lift."""
    colors = matplotlib.colormaps["viridis"](np.linspace(0.8, 0.1, len(table)))
    with create_figure(9, 3.8) as figure:
        power_axes, lift_axes = figure.subplots(1, 2, width_ratios=[3, 2])
        for color, (duration, rows) in zip(colors, curve.groupby("duration"), strict=True):
            rows = rows.sort_values("lift")
            power_axes.plot(rows["lift"], rows["power"], ".-", color=color, label=f"{duration}")
        power_axes.axhline(power, color=GREY, linewidth=0.8, linestyle=":")
        power_axes.set(title="A. Power", xlabel=f"True lift in {outcome}", ylim=(0, 1.02))
        power_axes.legend(title="Periods", loc="lower right")
        lift_axes.plot(table["duration"], table["detectable_lift"], color=GREY, zorder=1)
        lift_axes.scatter(table["duration"], table["detectable_lift"], color=colors)
        lift_axes.set(
            title=f"B. Lift detected with {format_percent(power)} power",
            xlabel="Periods of treatment",
            xmargin=0.08,
        )
        lift_axes.update_datalim([(table["duration"].iloc[0], 0)])
        lift_axes.autoscale_view()
        lift_axes.set_ylim(bottom=0)
        lift_axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        for axis in (power_axes.xaxis, power_axes.yaxis, lift_axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
    return figure


def plot_selection(values: pd.Series, power: float, outcome: str) -> Figure:
    """Plot a column of `UnitSelection.table`, whose index names each set."""
    shown = values.head(MAX_SETS_SHOWN)
    is_relative = values.name == "detectable_lift"
    labels = [
        name if len(name) <= MAX_LABEL_LENGTH else f"{name[: MAX_LABEL_LENGTH - 1]}…"
        for name in shown.index
    ]
    with create_figure(7, 1.3 + 0.26 * len(shown)) as figure:
        axes = figure.subplots()
        axes.barh(range(len(shown)), shown, height=0.65, color=[BLUE] + [GREY] * (len(shown) - 1))
        axes.set_yticks(range(len(shown)), labels)
        axes.set(
            title=f"Smallest effect detected with {format_percent(power)} power",
            xlabel=f"Lift in {outcome}" if is_relative else outcome,
            ylim=(len(shown) - 0.5, -0.5),
        )
        if is_relative:
            axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure
