"""The result of `Study.leave_one_out`: the sensitivity of the average effect to each donor."""

__lazy_modules__ = ["matplotlib.figure", "vbjax.causal.plots"]

import dataclasses
from typing import final

import equinox as eqx
import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from vbjax.backend.namespace import get_namespace
from vbjax.causal.contrasts import Contrasts
from vbjax.causal.frame.fitting import get_distribution
from vbjax.causal.inference.placebo import sort_units_by_level
from vbjax.causal.panel_checks import MAX_UNITS, generate_panel_checks
from vbjax.causal.plots import plot_leave_one_out
from vbjax.causal.result.weights import AbstractWeights
from vbjax.dataframe.summary import AbstractSummarized, Summary, format_number, wrap_paragraph
from vbjax.errors import InputError
from vbjax.validation import enforce_checks, require_count

SUMMARY_ROW_COUNT = 5


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LeaveOneOut(AbstractSummarized):
    """The average effect re-estimated without each donor in turn.

    Attributes
    ----------
    table : DataFrame
        The columns `donor, att, change`, in descending order of the absolute change.
    att : float
        The average effect with all donors.
    outcome : str
        The name of the outcome column.

    Examples
    --------
    >>> import vbjax as vb
    >>> panel = vb.datasets.prop99()
    >>> study = vb.counterfactual(
    ...     panel, "cigsale", "state", "year", treatment="treated", method=vb.SyntheticControl()
    ... )
    >>> list(study.leave_one_out().table.columns)
    ['donor', 'att', 'change']
    """

    table: pd.DataFrame
    att: float
    outcome: str

    def summary(self) -> Summary:
        """Summarise the range of the estimates, and the most influential donors.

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
        >>> print(study.leave_one_out().summary().splitlines()[0])
        Leaving out one donor
        """
        estimates = self.table["att"]
        facts = {
            "With all donors": format_number(self.att),
            "Without one": f"{format_number(estimates.min())} to {format_number(estimates.max())}",
        }
        note = wrap_paragraph(f"The largest changes, of {len(self.table)} donors left out:")
        table = self.table.head(SUMMARY_ROW_COUNT).set_index("donor").rename_axis(None)
        return Summary("Leaving out one donor", facts, note, table)

    def plot(self) -> Figure:
        """Plot the estimate without each of the 20 most influential donors.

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
        >>> study.leave_one_out().plot().axes[0].get_xlabel()
        'cigsale'
        """
        return plot_leave_one_out(self.table, self.att, self.outcome)


def _rank_donors(study: AbstractWeights) -> np.ndarray:
    """Return the indices of the donors with non-zero weight, by descending absolute weight.

    If the estimator has no weights, return all donors in ascending order of level.
    """
    data = study.panel.data
    donors = study.assignment.donors
    Y = get_namespace(data).nan_to_num(data.Y)
    order = np.asarray(sort_units_by_level(Y, study.assignment.first_cohort, donors))
    order = order[: int(donors.sum())]
    if "weights" not in study.fit.posterior:
        return order
    weights = abs(study.mean_weights.reindex(study.panel.units[order]).to_numpy()).round(6)
    nonzero_count = max(int(np.count_nonzero(weights)), 1)
    return order[np.argsort(-weights, kind="stable")[:nonzero_count]]


def _estimate_without_donor(study: AbstractWeights, donor: int) -> float:
    """Return the average effect with the column `donor` masked as padding."""
    data = study.panel.data
    valid = np.broadcast_to(np.arange(data.Y.shape[1]) != donor, data.Y.shape)
    masked_data = eqx.tree_at(lambda tree: tree.valid, data, valid, is_leaf=lambda x: x is None)
    enforce_checks(generate_panel_checks(masked_data), study.panel.labels)
    estimator, panel = study._prepare_refit(masked_data)
    offsets = panel.offset.T[study.assignment.treated]
    paths = offsets + panel.scale * estimator.predict_treated_paths(panel)
    distribution = dataclasses.replace(get_distribution(study.fit), mean=paths)
    return Contrasts(distribution, data.is_log).average(study._cell_weights).mean.item()


def run_leave_one_out(study: AbstractWeights, max_donors: int) -> LeaveOneOut:
    """Implement `Study.leave_one_out`."""
    require_count("most", max_donors, MAX_UNITS)
    if study.assignment.donors.sum() < 2:
        raise InputError("Leaving a donor out needs at least two donors.")
    donors = _rank_donors(study)[:max_donors]
    with jax.enable_x64(True):
        estimates = [_estimate_without_donor(study, donor) for donor in donors]
    table = pd.DataFrame({"donor": study.panel.units[donors], "att": estimates})
    table["change"] = table["att"] - study.att
    table = table.sort_values("change", key=abs, ascending=False, kind="stable", ignore_index=True)
    return LeaveOneOut(table, study.att, study.panel.outcome)
