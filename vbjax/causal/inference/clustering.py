"""Errors that are correlated within clusters, from a second fit to the clusters' mean outcomes.

The placebos of that fit are whole clusters, so it needs no model of the shocks that units share,
and it serves one treated cluster as well as many (Bertrand, Duflo and Mullainathan 2004).
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from vbjax.causal.error_correlation import normalize_covariance
from vbjax.causal.fixed_effects import interpolate_missing
from vbjax.causal.predictive import CounterfactualDistribution
from vbjax.causal.treatment_assignment import find_post_treatment_cells
from vbjax.data import PanelData
from vbjax.typing import Array

# A unit's variance exceeds its group's by at least this fraction, so that the correlation matrix
# is positive definite.
MIN_EXCESS_VARIANCE = 1e-6


class Groups(NamedTuple):
    """The units that share a cluster and an adoption date. The treated groups come first.

    Attributes
    ----------
    indices, shares
        Each unit's group, and its weight in that group's mean.
    """

    indices: Int[np.ndarray, " unit"]
    shares: Float[np.ndarray, " unit"]

    def sum_units(self, values: np.ndarray | Array) -> np.ndarray:
        """Return the sum over each group's units, which are the second axis of `values`."""
        sums = np.zeros((self.indices.max() + 1, len(values), *values.shape[2:]))
        np.add.at(sums, self.indices, np.swapaxes(values, 0, 1))
        return sums.swapaxes(0, 1)

    def average_units(self, values: np.ndarray | Array) -> np.ndarray:
        """Return each group's weighted mean of its finite `values`, or NaN if it has none."""
        values = np.asarray(values)
        weights = np.isfinite(values) * self.shares.reshape(-1, *(1,) * (values.ndim - 2))
        totals = self.sum_units(weights)
        sums = self.sum_units(weights * np.nan_to_num(values))
        return np.divide(sums, totals, out=np.full_like(sums, np.nan), where=totals > 0)


def find_groups(data: PanelData, clusters: Int[np.ndarray, " unit"]) -> Groups:
    """Return the groups of a concrete panel, weighted by each unit's mean of `unit_weights`."""
    adoption_rows = (~find_post_treatment_cells(data)).sum(axis=0)
    _, index = np.unique(np.column_stack([adoption_rows, clusters]), axis=0, return_inverse=True)
    weights = np.ones(len(clusters))
    if data.unit_weights is not None:
        weights = np.ma.masked_invalid(data.unit_weights).mean(axis=0).filled(0).clip(min=0)
        weights = weights + np.finfo(float).eps * weights.max()
    return Groups(index, weights / np.bincount(index, weights)[index])


def aggregate_panel(data: PanelData, groups: Groups) -> PanelData:
    """Return the panel of the groups' means. Imputation keeps their composition constant."""
    untreated = data.observed & ~find_post_treatment_cells(data)
    imputed = interpolate_missing(data.Y, untreated, data.periods)
    Y = groups.average_units(np.where(data.observed, data.Y, imputed))
    return PanelData(
        np.where(groups.sum_units(data.observed) > 0, Y, np.nan),
        groups.sum_units(data.treated) > 0,
        groups.sum_units(data.valid_cells) > 0,
        X=None if data.X is None else groups.average_units(data.X),
        traits=None if data.traits is None else groups.average_units(data.traits),
        period_numbers=data.period_numbers,
        donors=None if data.donors is None else groups.sum_units(data.donors[None])[0] > 0,
        is_log=data.is_log,
    )


def apply_group_errors(
    units: CounterfactualDistribution, means: CounterfactualDistribution, groups: Groups
) -> CounterfactualDistribution:
    """Return the distribution `units`, with errors whose group means are those of `means`.

    A unit's error is its group's, plus a deviation that keeps its variance near that in `units`
    and cancels in the group's mean.
    """
    index, shares = groups.indices[units.treated], groups.shares[units.treated]
    errors = means.errors[index]
    unit_variance, group_variance = (
        ((paths**2).sum(axis=1) * units.evaluation).sum(axis=1) + units.min_sd**2
        for paths in (units.errors, errors)
    )
    excess = np.maximum(unit_variance / group_variance - 1, MIN_EXCESS_VARIANCE)
    centering = np.eye(len(index)) - (index[:, None] == index) * shares
    covariance = means.correlation[np.ix_(index, index)] + centering * excess @ centering.T
    correlation, sd = normalize_covariance(covariance)
    return dataclasses.replace(
        units,
        errors=errors * sd[:, None, None],
        correlation=correlation,
        df=means.df,
        scale_to_sd_ratio=means.scale_to_sd_ratio,
    )
