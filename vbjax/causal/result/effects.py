"""A study's estimates, as labelled tables and numbers."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import cast

import numpy as np
import pandas as pd

from vbjax.causal.base import AbstractCounterfactualEstimator
from vbjax.causal.contrasts import Contrasts, Effects
from vbjax.causal.frame.fitting import FittedPanel, fit_leads, get_distribution
from vbjax.causal.frame.panel import LabelledPanel
from vbjax.causal.result.event_study import estimate_event_effects, tabulate_event_study
from vbjax.causal.standardization import StandardizedPanel
from vbjax.causal.treatment_assignment import (
    TreatmentAssignment,
    find_post_treatment_cells,
    read_assignment,
)
from vbjax.data import PanelData
from vbjax.dataframe.summary import AbstractSummarized
from vbjax.errors import InputError
from vbjax.posterior.fit import Fit
from vbjax.typing import Array


def require_power(power: object) -> None:
    """Raise unless `power` is a probability of at least one half."""
    if not isinstance(power, float | np.floating) or not 0.5 <= power < 1:
        raise InputError(f"power must be at least 0.5 and below 1, such as 0.8; got {power!r}.")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AbstractEffects(AbstractSummarized):
    """The estimates of a `Study`, on which its summary and robustness checks build."""

    method: AbstractCounterfactualEstimator
    fit: Fit
    panel: LabelledPanel
    level: float

    @functools.cached_property
    def assignment(self) -> TreatmentAssignment:
        """The treated units, their adoption dates and the donors, as masks."""
        return read_assignment(self.panel.data)

    @property
    def treated(self) -> Hashable | list[Hashable]:
        """The treated unit, or a list if there are several."""
        units = self.panel.treated_units.tolist()
        return units[0] if len(units) == 1 else units

    @property
    def start(self) -> Hashable:
        """The first period in which any unit is treated."""
        return self.panel.times[self._start_rows.min()]

    @property
    def att(self) -> float:
        """The average treatment effect on the treated, over their observed treated periods."""
        return self._average.mean.item()

    @property
    def att_interval(self) -> tuple[float, float]:
        """The interval for `att`."""
        lower, upper = self._average.compute_interval(self.level)
        return lower.item(), upper.item()

    @property
    def standard_error(self) -> float:
        """The standard error of `att`."""
        return self._average.standard_error.item()

    @property
    def p_value(self) -> float:
        """The two-sided p-value for `att = 0`. It is below `1 - level` iff the interval omits 0."""
        return self._average.p_value.item()

    def detectable_effect(self, power: float = 0.8) -> float:
        """Return the minimum detectable average effect of a test at significance `1 - level`.

        Parameters
        ----------
        power : float, default 0.8
            The probability that the interval excludes zero; at least 0.5 and below 1.

        Returns
        -------
        float
            The absolute effect, in the outcome's units.

        Examples
        --------
        >>> import vbjax as vb
        >>> panel = vb.datasets.prop99()
        >>> study = vb.counterfactual(
        ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.DiD()
        ... )
        >>> round(study.detectable_effect(power=0.8), 1)
        29.3
        """
        require_power(power)
        return self._average.compute_detectable_effect(power, self.level).item()

    @property
    def relative_effect(self) -> float:
        """`att` over the absolute average counterfactual; `exp(att) - 1` given `outcome_is_log`."""
        return float(self._to_relative(self.att))

    @property
    def relative_interval(self) -> tuple[float, float]:
        """The interval for `relative_effect`."""
        bounds = np.array(self.att_interval)
        if self.panel.data.is_log:
            lower, upper = bounds / (self._average.observed - bounds)
        else:
            lower, upper = self._to_relative(bounds)
        return float(lower), float(upper)

    @property
    def excluded(self) -> pd.DataFrame:
        """Each unit that could not be used, and the reason."""
        return pd.DataFrame(list(self.panel.excluded.items()), columns=["unit", "reason"])

    @property
    def gaps(self) -> np.ndarray:
        """The modelled outcome minus its counterfactual, as a (treated, time) array."""
        return self._select_treated(self.panel.data.Y - self.fit.posterior["counterfactual"].mean)

    @property
    def effects(self) -> pd.DataFrame:
        """Each treated unit's outcome, counterfactual, and effect with its bounds, by period.

        The pre-treatment effects are a diagnostic of the estimator.
        """
        observed = self._select_outcomes(self.panel.data.Y)
        lower, upper = self._counterfactual_band
        return self._tabulate_by_period(
            observed=observed,
            counterfactual=self._contrasts.counterfactuals,
            effect=observed - self._contrasts.counterfactuals,
            lower=observed - upper,
            upper=observed - lower,
        )

    @property
    def presence(self) -> pd.DataFrame:
        """The probability that an effect is present, in each observed treated period."""
        probability = self._select_treated(self.fit.posterior["presence"].mean)
        table = self._tabulate_by_period(probability=probability)
        return table[self.assignment.unit_masks.evaluation.ravel()].reset_index(drop=True)

    @property
    def cumulative(self) -> pd.DataFrame:
        """The cumulative effect over the treated units and periods, with its bounds."""
        times = self.panel.times[-len(self._cumulative.mean) :]
        return pd.DataFrame({"time": times} | self._build_effect_columns(self._cumulative))

    @property
    def unit_effects(self) -> pd.DataFrame:
        """Each treated unit's first treated period and average effect, with its bounds."""
        labels = {"unit": self.panel.treated_units, "start": self.panel.times[self._start_rows]}
        effects = self._contrasts.average_by_unit(self._unit_cell_weights)
        return pd.DataFrame(labels | self._build_effect_columns(effects))

    @property
    def cohort_effects(self) -> pd.DataFrame:
        """The average effect of the units with each adoption date, with its bounds."""
        start_rows = np.broadcast_to(self._start_rows[:, None], self._cell_weights.shape)
        table = self._tabulate_groups(self._cell_weights, start_rows, "cohort")
        return table.assign(cohort=self.panel.times[table["cohort"]])

    @property
    def carry_over(self) -> pd.DataFrame:
        """The average effect by the periods since a unit was last treated, with its bounds."""
        period_numbers = self.panel.period_numbers
        treated_numbers = np.where(self._select_treated(self.panel.data.treated), period_numbers, 0)
        delays = period_numbers - np.maximum.accumulate(treated_numbers, axis=1)
        return self._tabulate_groups(self._carry_over_weights, delays, "periods_after")

    @functools.cached_property
    def _event_study(self) -> pd.DataFrame:
        try:
            fits = [self._lead_fit]
        except InputError:  # no period can be held out, which `test_pre_trends` explains
            fits = []
        fits.append(FittedPanel(self.fit, self.panel))
        parts = [estimate_event_effects(fit, self._start_numbers, in_levels=True) for fit in fits]
        return tabulate_event_study(parts, self.level)

    @property
    def event_study(self) -> pd.DataFrame:
        """The average effect by periods since adoption, with pointwise and simultaneous bounds.

        The leads are forecasts by a second fit, which ends before they begin.
        """
        return self._event_study.copy()

    def tidy(self) -> pd.DataFrame:
        """Tabulate the average, cumulative and relative effects, and any average carry-over.

        Returns
        -------
        pandas.DataFrame
            The columns `term, estimate, standard_error, lower, upper, p_value`.

        Examples
        --------
        >>> import vbjax as vb
        >>> panel = vb.datasets.prop99()
        >>> study = vb.counterfactual(
        ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.DiD()
        ... )
        >>> study.tidy().set_index("term")["estimate"].round(2).to_dict()
        {'att': -27.35, 'cumulative': -328.19, 'relative_effect': -0.31}
        """

        def describe_last(effects: Effects) -> list[float]:
            bounds = effects.compute_interval(self.level)
            columns = (effects.mean, effects.standard_error, *bounds, effects.p_value)
            return [column[-1] for column in columns]

        # The standard error of the relative effect is by the delta method.
        slope = 1 if self.panel.outcome_is_log else 1 / self._absolute_baseline
        if self.panel.outcome_is_log or self.panel.data.is_log:
            slope *= 1 + self.relative_effect
        relative = [self.relative_effect, slope * self.standard_error, *self.relative_interval]
        rows = {
            "att": describe_last(self._average),
            "cumulative": describe_last(self._cumulative),
            "relative_effect": [*relative, self.p_value],
        }
        if self._carry_over_weights.any():
            rows["carry_over"] = describe_last(self._contrasts.average(self._carry_over_weights))
        columns = ["estimate", "standard_error", "lower", "upper", "p_value"]
        return pd.DataFrame.from_dict(rows, "index", columns=columns).reset_index(names="term")

    def _prepare_refit(
        self, data: PanelData
    ) -> tuple[AbstractCounterfactualEstimator, StandardizedPanel]:
        """Return the fitted estimator tuned to `data`, and the standardised panel."""
        return cast(AbstractCounterfactualEstimator, self.fit.model).prepare_panel(data)

    def _select_treated(self, panel: Array) -> np.ndarray:
        """Return the treated units' columns of a (time, unit) array, as rows."""
        return np.asarray(panel).T[self.assignment.treated]

    def _select_outcomes(self, panel: Array) -> np.ndarray:
        """Return `_select_treated` of modelled outcomes, in the table's units."""
        values = self._select_treated(panel)
        return np.exp(values) if self.panel.data.is_log else values

    def _tabulate_by_period(self, **paths: np.ndarray) -> pd.DataFrame:
        index = pd.MultiIndex.from_product(
            [self.panel.treated_units, self.panel.times], names=["unit", "time"]
        )
        columns = {name: values.ravel() for name, values in paths.items()}
        return pd.DataFrame(columns, index).reset_index()

    def _tabulate_groups(self, weights: np.ndarray, keys: np.ndarray, name: str) -> pd.DataFrame:
        """Return the average effect of the weighted cells with each of `keys`, as column `name`."""
        labels = np.unique(keys[weights > 0])
        groups = np.where(weights > 0, np.searchsorted(labels, keys), -1)
        has_unit = np.zeros((len(weights), len(labels) + 1), bool)
        np.put_along_axis(has_unit, groups, True, axis=1)
        columns = {name: labels, "units": has_unit[:, :-1].sum(axis=0)}
        effects = self._contrasts.average(weights, groups)
        return pd.DataFrame(columns | self._build_effect_columns(effects))

    def _build_effect_columns(self, effects: Effects) -> dict[str, np.ndarray]:
        lower, upper = effects.compute_interval(self.level)
        return {"effect": effects.mean, "lower": lower, "upper": upper}

    def _to_relative(self, effect: np.ndarray | float) -> np.ndarray:
        if self.panel.outcome_is_log:
            return np.asarray(np.expm1(effect))
        return np.asarray(effect) / self._absolute_baseline

    @functools.cached_property
    def _contrasts(self) -> Contrasts:
        return Contrasts(get_distribution(self.fit), self.panel.data.is_log)

    @functools.cached_property
    def _average(self) -> Effects:
        return self._contrasts.average(self._cell_weights)

    @functools.cached_property
    def _cumulative(self) -> Effects:
        return self._contrasts.accumulate(np.asarray(get_distribution(self.fit).total_weights))

    @functools.cached_property
    def _lead_fit(self) -> FittedPanel:
        return fit_leads(self.method, self.panel)

    @property
    def _cell_weights(self) -> np.ndarray:
        return np.asarray(get_distribution(self.fit).effect_weights)

    @property
    def _unit_cell_weights(self) -> np.ndarray:
        """`_cell_weights`, but equal for a unit that has no weight."""
        has_weight = self._cell_weights.any(axis=1, keepdims=True)
        return np.where(has_weight, self._cell_weights, self.assignment.unit_masks.evaluation)

    @property
    def _carry_over_weights(self) -> np.ndarray:
        data = self.panel.data
        cells = find_post_treatment_cells(data) & data.observed & ~data.treated
        return self.panel.weigh_cells(cells)

    @property
    def _counterfactual_band(self) -> list[np.ndarray]:
        bounds = self.fit.posterior["counterfactual"].interval(self.level)
        return [self._select_outcomes(bound) for bound in bounds]

    @property
    def _start_rows(self) -> np.ndarray:
        return np.asarray(self.assignment.unit_masks.post_treatment.argmax(axis=1))

    @property
    def _start_numbers(self) -> pd.Series:
        return pd.Series(self.panel.period_numbers[self._start_rows], self.panel.treated_units)

    @property
    def _absolute_baseline(self) -> float:
        return abs(self._average.counterfactual.item()) or np.nan
