"""The fit of an estimator to a labelled panel, and to its held-out pre-treatment periods."""

import dataclasses
from typing import NamedTuple, cast

import equinox as eqx
import numpy as np
from jaxtyping import PRNGKeyArray

from vbjax.causal.base import AbstractCounterfactualEstimator
from vbjax.causal.estimators.predictors import AbstractPredictorEstimator
from vbjax.causal.frame.panel import LabelledPanel
from vbjax.causal.frame.preparation import prepare_panel
from vbjax.causal.inference import clustering
from vbjax.causal.panel_checks import MIN_SERIES_PRE_PERIODS
from vbjax.causal.predictive import CounterfactualDistribution
from vbjax.causal.treatment_assignment import find_post_treatment_cells
from vbjax.dataframe.fitting import fit_in_float64
from vbjax.errors import InputError
from vbjax.inference.model import AbstractMethod
from vbjax.posterior.fit import Fit
from vbjax.validation import Labels

# The leads are this share of a unit's pre-treatment periods, within these bounds. The rest, and at
# least as many as the estimator needs, are its training periods.
LEAD_SHARE = 3 / 4
LEAD_COUNT_BOUNDS = (12, 50)


class FittedPanel(NamedTuple):
    """A fit, and the usable part of the panel, which it describes."""

    fit: Fit
    panel: LabelledPanel


def get_distribution(fit: Fit) -> CounterfactualDistribution:
    """Return the joint distribution of a counterfactual estimator's fit."""
    return cast(CounterfactualDistribution, fit.posterior.joint)


def _cluster_errors(fit: Fit, panel: LabelledPanel, labels: Labels) -> Fit:
    """Return `fit` with errors that are correlated within `panel.clusters`."""
    assert panel.clusters is not None
    groups = clustering.find_groups(panel.data, panel.clusters)
    _, first_units = np.unique(groups.indices, return_index=True)
    labels = {**labels, "unit": [f"the cluster of {unit}" for unit in panel.units[first_units]]}
    try:
        group_fit = fit_in_float64(
            fit.model, clustering.aggregate_panel(panel.data, groups), labels
        )
    except InputError as error:
        raise InputError(f"cluster= takes each cluster's mean as one unit. {error}") from None
    joint = clustering.apply_group_errors(
        get_distribution(fit), get_distribution(group_fit), groups
    )
    marginals = fit.posterior.marginals | joint.compute_marginals()
    marginals["placebos"] = group_fit.posterior["placebos"]
    posterior = dataclasses.replace(fit.posterior, marginals=marginals, joint=joint)
    return eqx.tree_at(lambda tree: tree.posterior, fit, posterior)


def fit_panel(
    estimator: AbstractCounterfactualEstimator,
    panel: LabelledPanel,
    sampler: AbstractMethod | None = None,
    key: PRNGKeyArray | None = None,
) -> FittedPanel:
    """Fit `estimator` in float64 to the usable part of `panel`."""
    panel = prepare_panel(estimator, panel)
    model = estimator.bind_calendar(panel.seasonal_periods)
    labels = panel.labels
    if isinstance(estimator, AbstractPredictorEstimator):
        model = estimator.resolve_labels(panel.find_rows)
        labels = {**labels, "predictor": estimator.predictors}
    fit = fit_in_float64(model, panel.data, labels, method=sampler, key=key)
    return FittedPanel(
        fit if panel.clusters is None else _cluster_errors(fit, panel, labels), panel
    )


def fit_leads(estimator: AbstractCounterfactualEstimator, panel: LabelledPanel) -> FittedPanel:
    """Fit `estimator` with each unit treated in its last pre-treatment periods, and no later."""
    estimator, data = estimator.drop_dated_options(), panel.data
    post_cells = find_post_treatment_cells(data)
    is_treated = post_cells.any(axis=0)
    ranks = (data.observed & ~post_cells).cumsum(axis=0)
    lead_counts = np.clip(LEAD_SHARE * ranks[-1], *LEAD_COUNT_BOUNDS).astype(int)
    has_placebos = (~is_treated).sum() > 1
    min_count = max(estimator.min_pre_periods, 1 if has_placebos else MIN_SERIES_PRE_PERIODS)
    training_counts = np.maximum(ranks[-1] - lead_counts, min_count)
    is_lead = (ranks > training_counts) & ~post_cells & is_treated
    if not is_lead.any():
        raise InputError(f"{estimator.name} needs every pre-treatment period, so none is a lead.")
    backdated = panel.replace_arrays(treated=is_lead, valid=~post_cells)
    backdated = backdated.select_units(is_lead.any(axis=0) | ~is_treated)
    last_row = np.flatnonzero(is_lead.any(axis=1))[-1]
    return fit_panel(estimator, backdated.select_rows(slice(last_row + 1)))
