"""A study's donor weights, covariate slopes and predictor balance, as labelled tables."""

import dataclasses

import numpy as np
import pandas as pd

from vbjax.causal.result.effects import AbstractEffects
from vbjax.errors import InputError


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AbstractWeights(AbstractEffects):
    """The part of a `Study` that describes how its counterfactual is composed."""

    @property
    def weights(self) -> pd.DataFrame:
        """Each donor's weight in each period, for each treated unit."""
        donors = self.assignment.controls
        times = self.panel.times
        index = pd.MultiIndex.from_product(
            [self.panel.treated_units, self.panel.units[donors], times],
            names=["treated", "donor", "time"],
        )
        weights = self._get_weights()[:, :, donors].mT
        weights = np.broadcast_to(weights, (*weights.shape[:2], len(times)))
        return pd.DataFrame({"weight": weights.ravel()}, index).reset_index()

    @property
    def mean_weights(self) -> pd.Series:
        """Each donor's weight, averaged over the treated units and the treated periods."""
        exposure = self.assignment.unit_masks.exposure
        total = (self._get_weights() * exposure[:, :, None]).sum(axis=(0, 1))
        weights = pd.Series(total / exposure.sum(), self.panel.units, name="weight")
        return weights[self.assignment.controls]

    @property
    def slopes(self) -> pd.Series:
        """The slope of the outcome on each covariate."""
        return pd.Series(self.fit.posterior["slopes"].mean, self.panel.covariates, name="slope")

    @property
    def balance(self) -> pd.DataFrame:
        """Each predictor's value for the treated unit, its synthetic control and the donor mean."""
        predictors = getattr(self.method, "predictors", ())
        if not predictors:
            raise InputError(
                "A balance table needs SyntheticControl or RegressionWeights with predictors."
            )
        posterior = self.fit.posterior
        values = posterior["predictors"].mean
        columns = {
            "treated": values[np.arange(len(values)), :, self.assignment.unit_masks.unit],
            "synthetic": (values * posterior["weights"].mean[:, None]).sum(axis=2),
            "donor_mean": values[:, :, self.assignment.donors].mean(axis=2),
        }
        if "v" in posterior:
            columns["v"] = posterior["v"].mean
        index = pd.MultiIndex.from_product(
            [self.panel.treated_units, list(map(str, predictors))], names=["unit", "predictor"]
        )
        flat_columns = {name: column.ravel() for name, column in columns.items()}
        return pd.DataFrame(flat_columns, index).reset_index()

    def _get_weights(self) -> np.ndarray:
        """Return the weights as (treated, time, unit), with one period if they are constant."""
        if "weights" not in self.fit.posterior:
            raise InputError(f"{self.method.name} has no donor weights.")
        weights = np.asarray(self.fit.posterior["weights"].mean)
        if self.panel.control_scales is not None:
            weights = weights * self.panel.control_scales
        return weights if weights.ndim == 3 else weights[:, None]
