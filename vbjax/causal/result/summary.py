"""The text summary of a study."""

from collections.abc import Collection, Iterable

import numpy as np
import pandas as pd

from vbjax.causal.estimators.base import AbstractPlaceboEstimator
from vbjax.causal.estimators.trop import PENALTY_NAMES
from vbjax.causal.frame.preparation import describe_exclusions
from vbjax.causal.result.weights import AbstractWeights
from vbjax.dataframe.input.calendar import format_times
from vbjax.dataframe.summary import (
    Summary,
    format_bound_headings,
    format_number,
    format_percent,
    wrap_paragraph,
)

MAX_DONORS_SHOWN = 5
MIN_WEIGHT_SHOWN = 0.005
MAX_UNITS_NAMED = 4


def describe_rejection_rate(rate: float, level: float) -> dict[str, str]:
    """Return the summary's line on a test's rejection `rate` among the placebos, if it has one."""
    nominal = format_percent(1 - level)
    return {} if np.isnan(rate) else {"Rejects on placebos": f"{rate:.0%}, at a nominal {nominal}"}


def _format_range(values: Iterable[object]) -> str:
    """Return "first to last", or one value if the two are equal."""
    labels = list(map(str, values))
    first, last = labels[0], labels[-1]
    return first if first == last else f"{first} to {last}"


def format_units(units: Collection[object]) -> str:
    """Return the names of a few units, or the count of many."""
    return ", ".join(map(str, units)) if len(units) <= MAX_UNITS_NAMED else f"{len(units)} units"


def _describe_periods(study: AbstractWeights) -> str:
    start_rows = np.sort(study._start_rows)
    post_counts = len(study.panel.times) - start_rows[::-1]
    text = f"{_format_range(start_rows)} before and {_format_range(post_counts)} after"
    if carry_over_count := int(study._carry_over_weights.any(axis=0).sum()):
        text += f" ({carry_over_count} with carry-over)"
    missing_count = (~study.panel.data.observed[:, study.assignment.treated]).sum()
    return f"{text}, {missing_count} of them with no outcome" if missing_count else text


def _describe_donors(study: AbstractWeights) -> str:
    assignment = study.assignment
    if not assignment.controls.any():
        return "none, so this is an interrupted time series"
    text = f"{assignment.donors.sum()}"
    if imputed_count := (~study.panel.data.observed[:, assignment.donors]).sum():
        text += f", with {imputed_count} missing outcomes imputed"
    if later_count := (assignment.controls & assignment.treated).sum():
        text += f"; and {later_count} more until they are treated"
    return text


def _describe_pre_treatment_fit(study: AbstractWeights) -> str:
    residuals = study.gaps[study.assignment.unit_masks.training]
    rmse = format_number(np.mean(residuals**2) ** 0.5)
    is_in_sample = isinstance(study.method, AbstractPlaceboEstimator)
    return rmse if is_in_sample else f"{rmse} (one period ahead)"


def _collect_facts(study: AbstractWeights) -> dict[str, object]:
    panel = study.panel
    adoption_dates = format_times(panel.times[np.sort(study._start_rows)])
    slopes = [f"{name} (slope {format_number(slope)})" for name, slope in study.slopes.items()]
    facts = {
        "Outcome": f"{panel.outcome}, modelled in logs" if panel.data.is_log else panel.outcome,
        "Treated": f"{format_units(panel.treated_units)}, from {_format_range(adoption_dates)}",
        "Periods": _describe_periods(study),
        **panel.time_index.describe_calendar(panel.missing_count),
        "Donors": _describe_donors(study),
        **panel.options,
        "Covariates": ", ".join(slopes),
        "Pre-treatment RMSE": _describe_pre_treatment_fit(study),
    }
    for name in ("penalty", "factors"):
        if name in study.fit.posterior:
            facts[name.capitalize()] = f"{study.fit.posterior[name].mean:.4g}"
    for name in PENALTY_NAMES:
        if name in study.fit.posterior:
            given = getattr(study.method, name)
            facts[name] = f"{study.fit.posterior[name].mean if given is None else given:.4g}"
    return {name: fact for name, fact in facts.items() if fact}


def label_relative_effect(study: AbstractWeights) -> str:
    """Return the name of `relative_effect`, which says what it is a percentage of."""
    if study.panel.outcome_is_log:
        return "Relative effect, exp(effect) - 1"
    return f"Effect / counterfactual {study.panel.outcome}"


def _tabulate_effects(study: AbstractWeights) -> pd.DataFrame:
    estimates = study.tidy().set_index("term")[["estimate", "lower", "upper"]]
    table = estimates.map(format_number)
    table.loc["relative_effect"] = estimates.loc["relative_effect"].map("{:.1%}".format)
    names = {
        "att": "Average effect",
        "cumulative": "Cumulative effect",
        "relative_effect": label_relative_effect(study),
        "carry_over": "Average carry-over",
    }
    table = table.rename(index=names).rename_axis(None)
    return table.set_axis(["estimate", *format_bound_headings(study.level)], axis=1)


def _describe_calibration(study: AbstractWeights) -> str:
    method = study.method
    placebo_count = int(study.fit.posterior["placebos"].mean)
    if getattr(method, "intervals", None) == "published":
        error = format_number(study.standard_error)
        return (
            f"The standard error, {error}, is the published one, whose intervals are often too "
            "narrow on real panels."
        )
    if not placebo_count:
        borrows_model = isinstance(method, AbstractPlaceboEstimator)
        model = "TVPControl's model" if borrows_model else "the model"
        return (
            f"Too few donors can serve as placebos, so the intervals come from {model}, "
            "calibrated on placebos in time."
        )
    noun = "donors" if study.panel.clusters is None else "clusters"
    return f"Intervals are calibrated on the placebo errors of {placebo_count} {noun}."


def _describe_inference(study: AbstractWeights) -> str:
    observed, counterfactual = (format_number(mean.item()) for mean in study._average[:2])
    lower, upper = study.att_interval
    relation = "includes" if lower <= 0 <= upper else "excludes"
    return wrap_paragraph(
        f"Under treatment the outcome averaged {observed}, against a counterfactual of "
        f"{counterfactual}. The {format_percent(study.level)} interval {relation} zero "
        f"(two-sided p = {study.p_value:.3g}). {_describe_calibration(study)} The minimum "
        f"detectable effect at 80% power is {format_number(study.detectable_effect(0.8))}."
    )


def _describe_largest_weights(study: AbstractWeights) -> str:
    if "weights" not in study.fit.posterior or study.mean_weights.nunique() <= 1:
        return ""
    largest = study.mean_weights.nlargest(MAX_DONORS_SHOWN)
    shown = largest[largest >= MIN_WEIGHT_SHOWN]
    donors = ", ".join(f"{name} {weight:.2f}" for name, weight in shown.items())
    return wrap_paragraph(f"Largest weights after treatment: {donors}.") if donors else ""


def summarize_study(study: AbstractWeights) -> Summary:
    """Implement `Study.summary`."""
    return Summary(
        f"Counterfactual by {study.method.name}",
        _collect_facts(study),
        _tabulate_effects(study),
        _describe_inference(study),
        _describe_largest_weights(study),
        wrap_paragraph(describe_exclusions(study.panel)),
    )
