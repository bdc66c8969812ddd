"""Placebo experiments in the last windows of an untreated panel."""

import dataclasses
from typing import NamedTuple, final

import numpy as np

from vbjax.causal.base import AbstractCounterfactualEstimator
from vbjax.causal.contrasts import Contrasts, Effects
from vbjax.causal.frame.fitting import fit_panel, get_distribution
from vbjax.causal.frame.panel import LabelledPanel
from vbjax.causal.masked_statistics import has_variation

# Windows after the first are used only if their training sample is at least half of the panel.
MAX_WINDOW_COUNT = 3


class Trials(NamedTuple):
    """The placebo experiments of one set of units and one duration.

    Attributes
    ----------
    effects
        The windows' mean counterfactual, with the root mean square of their standard errors.
    placebo_rmse
        The root mean square of the windows' estimated effects, whose true value is zero.
    panel
        The usable part of the panel in the last window.
    """

    duration: int
    effects: Effects
    placebo_rmse: float
    panel: LabelledPanel

    @property
    def baseline(self) -> float:
        """The denominator of a lift."""
        return abs(self.effects.counterfactual.item()) or np.nan


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Planner:
    """Runs placebo experiments with `estimator` on `panel`, in which no cell is treated."""

    estimator: AbstractCounterfactualEstimator
    panel: LabelledPanel
    power: float
    level: float

    def find_candidates(self, duration: int) -> np.ndarray:
        """Return the units that vary before the last window, and are observed enough to treat."""
        Y, observed = self.panel.data.Y, self.panel.data.observed
        is_varying = has_variation(Y[:-duration], observed[:-duration])
        return np.array(is_varying & observed[-1] & (observed.mean(axis=0) > 0.5))

    def run_trials(self, members: np.ndarray, duration: int) -> Trials:
        """Treat the units in the mask `members` in each of the last windows of this `duration`."""
        row_count = len(self.panel.times)
        window_count = np.clip(row_count // 2 // duration, 1, MAX_WINDOW_COUNT)
        panels: list[LabelledPanel] = []
        estimates: list[Effects] = []
        for stop in row_count - duration * np.arange(window_count):
            treated = np.outer(np.arange(stop) >= stop - duration, members)
            if estimates and not self.panel.data.observed[: stop - duration, members].any():
                break
            window = self.panel.select_rows(slice(stop)).replace_arrays(treated=treated)
            fit, panel = fit_panel(self.estimator, window)
            distribution = get_distribution(fit)
            contrasts = Contrasts(distribution, panel.data.is_log)
            panels.append(panel)
            estimates.append(contrasts.average(np.asarray(distribution.effect_weights)))
        variance = np.mean([estimate.standard_error**2 for estimate in estimates], axis=0)
        mse = np.mean([estimate.mean**2 for estimate in estimates])
        baseline = np.mean([estimate.counterfactual for estimate in estimates], axis=0)
        effects = estimates[0]._replace(counterfactual=baseline, standard_error=np.sqrt(variance))
        return Trials(duration, effects, float(np.sqrt(mse)), panels[0])

    def describe_trials(self, trials: Trials) -> dict[str, float]:
        """Return the row of a table of detectable effects."""
        detectable = trials.effects.compute_detectable_effect(self.power, self.level).item()
        return {
            "duration": trials.duration,
            "detectable_effect": detectable,
            "detectable_lift": detectable / trials.baseline,
            "standard_error": trials.effects.standard_error.item(),
            "placebo_rmse": trials.placebo_rmse,
        }
