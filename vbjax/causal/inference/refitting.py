"""Refits of an estimator on other training periods, for conformal inference and cross-fitting."""

import copy
from collections.abc import Callable
from typing import final

import numpy as np

from vbjax.backend.namespace import get_namespace
from vbjax.causal.base import AbstractCounterfactualEstimator
from vbjax.causal.inference import placebo
from vbjax.causal.standardization import StandardizedPanel
from vbjax.errors import InputError

MAX_PLACEBOS = 40


@final
class Refitter:
    """Refits an exchangeable estimator to the mean of one cohort, on a concrete panel.

    Attributes
    ----------
    y, scale
        The treated units' weighted mean standardised outcome, and the scale of the standardisation.
    pre_treatment, post_treatment
        The pre-treatment and the treated periods in which every treated unit is observed.
    """

    def __init__(
        self, estimator: AbstractCounterfactualEstimator, panel: StandardizedPanel, test_name: str
    ) -> None:
        if not estimator.is_exchangeable:
            raise InputError(
                f"{test_name} needs a method that ignores the order of the periods, as this "
                f"{estimator.name} does not. SyntheticControl without predictors, "
                "BayesianSyntheticControl, DiD, ArCo, InteractiveFixedEffects and "
                "MatrixCompletion do."
            )
        masks = panel.assignment.unit_masks
        if (masks.post_treatment != masks.post_treatment[0]).any():
            raise InputError(f"{test_name} needs one treatment date. Fit each cohort separately.")
        self.estimator = estimator
        self.panel = panel
        self.scale = float(panel.scale)
        self.masks = panel.assignment.first_cohort
        weights = np.where(masks.evaluation, panel.unit_weights.T[masks.unit], 0).sum(axis=1)
        weights = weights / masks.evaluation.sum(axis=1)
        self.y = np.average(panel.outcomes[:, masks.unit], axis=1, weights=weights)
        self.pre_treatment = np.asarray(masks.training.all(axis=0))
        self.post_treatment = np.asarray(masks.evaluation.all(axis=0))
        if self.pre_treatment.sum() < 2 or not self.post_treatment.any():
            raise InputError(f"{test_name} needs periods in which every treated unit is observed.")

    def compute_residuals(self, y: np.ndarray, training: np.ndarray) -> np.ndarray:
        """Return `y` minus its counterfactual in all periods, after a fit to `training`."""
        xp = get_namespace(self.panel)
        masks = self.masks._replace(training=xp.asarray(training))
        path = self.estimator.predict_path(self.panel, xp.where(training, y, 0), masks)
        return y - np.asarray(path)

    def compute_rejection_rate(
        self, compute_p_value: Callable[["Refitter"], float], level: float
    ) -> float:
        """Return the fraction of placebo donors for which a test rejects; NaN without any."""
        eligible = placebo.find_eligible_donors(self.panel.untreated, self.masks)
        if not eligible.any():
            return np.nan
        rejections = []
        for unit in placebo.select_placebos(self.panel.Y, self.masks, eligible, MAX_PLACEBOS)[0]:
            refitter = copy.copy(self)
            refitter.masks = self.masks.make_placebo(unit)
            refitter.y = np.asarray(self.panel.Y[:, unit])
            rejections.append(round(compute_p_value(refitter), 9) <= round(1 - level, 9))
        return float(np.mean(rejections))
