"""`vb.compare`: measuring one posterior against another, such as VB against NUTS."""

__lazy_modules__ = ["matplotlib.figure", "numpyro.diagnostics", "vbjax.dataframe"]

import dataclasses
import math
from functools import partial
from typing import Any, cast, final

import equinox as eqx
import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

from vbjax.backend.conversion import to_numpy
from vbjax.dataframe import plots
from vbjax.dataframe.result import AbstractResult, build_long_table
from vbjax.dataframe.summary import AbstractSummarized, Summary
from vbjax.errors import InputError
from vbjax.posterior.fit import Fit, require_fit
from vbjax.posterior.marginals import Empirical, Point

DIAGNOSTICS_CHUNK_SIZE = 500


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison(AbstractSummarized):
    """The result of `vb.compare`.

    Attributes
    ----------
    entries : pandas.DataFrame
        A row for each entry of each output whose reference sd is positive. `gap` is the fit's mean
        minus the reference's, in reference sds, and `sd_ratio` is the ratio of the sds. An MCMC
        reference adds its split `r_hat` and effective sample size, `ess`.
    differences : list of str
        How the two models or data sets differ. If there are any, `gap` is not only approximation
        error.
    seconds : tuple of float
        The wall times of the fit and of the reference, including compilation.
    """

    entries: pd.DataFrame
    differences: list[str]
    seconds: tuple[float | None, float | None]
    descriptions: tuple[str, str]

    @property
    def table(self) -> pd.DataFrame:
        """The median and extremes over each output's entries, with `gap` as an absolute value."""
        groups = self.entries.assign(gap=self.entries["gap"].abs()).groupby("output", sort=False)
        columns = {
            "gap": ("gap", "median"),
            "max_gap": ("gap", "max"),
            "sd_ratio": ("sd_ratio", "median"),
            "min_sd_ratio": ("sd_ratio", "min"),
            "max_sd_ratio": ("sd_ratio", "max"),
            "max_r_hat": ("r_hat", "max"),
            "min_ess": ("ess", "min"),
        }
        return groups.agg(
            **{name: spec for name, spec in columns.items() if spec[0] in self.entries}
        )

    def summary(self) -> Summary:
        """Summarize the two fits, whether they have the same target, and `table`.

        Returns
        -------
        Summary

        Examples
        --------
        >>> import jax
        >>> import vbjax as vb
        >>> jax.config.update("jax_enable_x64", True)
        >>> model = vb.LogDensity(lambda parameters: -parameters["mu"] ** 2 / 2, {"mu": 0.0})
        >>> reference = vb.fit(model, method=vb.NUTS(), key=jax.random.key(0))
        >>> comparison = vb.compare(vb.fit(model), reference)
        >>> "the same model" in comparison.summary()
        True
        """
        facts = dict(zip(["Fit", "Reference"], self.descriptions, strict=True))
        facts["Targets"] = "the same model"
        note = (
            "Medians and extremes over entries. gap is the difference in means, in reference sds."
        )
        if self.differences:
            facts["Targets"] = f"DIFFER: {'; '.join(self.differences)}"
            note += "\nThe targets differ, so gap is not only the error of an approximation."
        return Summary("Comparison", facts, self.table.rename_axis(None), note)

    def plot(self) -> Figure:
        """Plot each entry's `gap` against its `sd_ratio`. Equal posteriors lie at (0, 1).

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> import jax
        >>> import vbjax as vb
        >>> jax.config.update("jax_enable_x64", True)
        >>> model = vb.LogDensity(lambda parameters: -parameters["mu"] ** 2 / 2, {"mu": 0.0})
        >>> reference = vb.fit(model, method=vb.NUTS(), key=jax.random.key(0))
        >>> comparison = vb.compare(vb.fit(model), reference)
        >>> comparison.plot().axes[0].get_title("left")
        'mu'
        """
        caveat = " (their targets differ)" if self.differences else ""
        return plots.plot_comparison(self.entries, f"The fit against the reference{caveat}")


def compare(fit: Fit | AbstractResult, reference: Fit | AbstractResult) -> Comparison:
    """Measure a posterior against a reference, usually one from `method=vb.NUTS()`.

    Parameters
    ----------
    fit, reference : Fit or result
        Two single fits to the same data, from `vb.fit` or `vb.estimate`.

    Returns
    -------
    Comparison

    Examples
    --------
    >>> import jax
    >>> import vbjax as vb
    >>> jax.config.update("jax_enable_x64", True)
    >>> model = vb.LogDensity(lambda parameters: -parameters["mu"] ** 2 / 2, {"mu": 0.0})
    >>> reference = vb.fit(model, method=vb.NUTS(), key=jax.random.key(0))
    >>> comparison = vb.compare(vb.fit(model), reference)
    >>> bool(comparison.table.loc["mu", "max_gap"] < 0.2)
    True
    """
    first = get_single_fit(fit)
    second = get_single_fit(reference, "reference")
    tables = {}
    for name, dims in first.model.dims.items():
        if columns := _compare_output(first, second, name):
            if isinstance(fit, AbstractResult):
                table = fit.build_output_table(name, columns)
            else:
                positions = map(range, columns["gap"].shape)
                table = build_long_table(columns, dict(zip(dims, positions, strict=True)))
            tables[name] = table.dropna(subset="gap")
    if not tables:
        raise InputError("The two fits share no output that has an sd.")
    entries = pd.concat(tables, names=["output"]).reset_index(0).reset_index(drop=True)
    differences = _list_differences(first.model, second.model)
    if (
        isinstance(fit, AbstractResult)
        and isinstance(reference, AbstractResult)
        and not _have_same_data(fit, reference)
    ):
        differences.append("the data are not the same")
    descriptions = _describe_fit(first), _describe_fit(second)
    return Comparison(entries, differences, (first.seconds, second.seconds), descriptions)


def get_single_fit(result: Any, name: str = "fit") -> Fit:
    """Return `result` or its `fit`, in NumPy arrays. `name` is the parameter that received it."""
    fit = result.fit if isinstance(getattr(result, "fit", None), Fit) else result
    require_fit(fit, name, expected="a single fit or result, from vb.fit or vb.estimate")
    return to_numpy(fit)


def _compare_output(fit: Fit, reference: Fit, name: str) -> dict[str, np.ndarray]:
    """Return the columns of `Comparison.entries`, or none if the output has no sd to compare."""
    actual = fit.posterior[name]
    expected = reference.posterior.marginals.get(name)
    if expected is None or isinstance(actual, Point) or isinstance(expected, Point):
        return {}
    if reference.uncertainty == "MCMC" and not isinstance(expected, Empirical):
        return {}  # it was derived from the draws, as a calibrated interval is
    if actual.mean.shape != expected.mean.shape:
        raise InputError(
            f"{name!r} has shape {actual.mean.shape} in one fit and {expected.mean.shape} in the "
            "other. Compare fits to the same data."
        )
    sd = np.where((expected.sd > 0) & (expected.sd < np.inf), expected.sd, np.nan)
    if np.isnan(sd).all():
        return {}
    columns = {
        "gap": np.asarray(actual.mean - expected.mean) / sd,
        "sd_ratio": np.asarray(actual.sd) / sd,
    }
    if reference.uncertainty == "MCMC":
        columns |= _compute_mcmc_diagnostics(reference, name)
    return columns


def _compute_mcmc_diagnostics(fit: Fit, name: str) -> dict[str, np.ndarray]:
    draws = np.asarray(cast(Empirical, fit.posterior[name]).draws)
    chains = draws.reshape(-1, *fit.state.divergences.shape).transpose(1, 2, 0)
    chunks = np.array_split(chains, math.ceil(chains.shape[2] / DIAGNOSTICS_CHUNK_SIZE), axis=2)
    with np.errstate(invalid="ignore", divide="ignore"):  # for entries that are known exactly
        return {
            column: np.concatenate(list(map(statistic, chunks))).reshape(draws.shape[:-1])
            for column, statistic in [("r_hat", split_gelman_rubin), ("ess", effective_sample_size)]
        }


def _list_differences(model: eqx.Module, reference: eqx.Module) -> list[str]:
    if type(model) is not type(reference):
        return [f"{type(model).__name__} against {type(reference).__name__}"]
    differences = []
    # A field that is hidden from repr is inferred from the data, and is not an option.
    for name in [field.name for field in dataclasses.fields(model) if field.repr]:
        actual = getattr(model, name)
        expected = getattr(reference, name)
        if isinstance(actual, eqx.Module):
            differences += _list_differences(actual, expected)
        elif not eqx.tree_equal(actual, expected):
            differences.append(f"{name} is {actual} in the fit and {expected} in the reference")
    return differences


def _have_same_data(first: AbstractResult, second: AbstractResult) -> bool:
    first_arrays = jax.tree.leaves(first.fitted_arrays)
    second_arrays = jax.tree.leaves(second.fitted_arrays)
    are_equal = partial(np.array_equal, equal_nan=True)
    return len(first_arrays) == len(second_arrays) and all(
        map(are_equal, first_arrays, second_arrays)
    )


def _describe_fit(fit: Fit) -> str:
    parts = [type(fit.model).__name__, fit.uncertainty]
    parts.append("not timed" if fit.seconds is None else f"{fit.seconds:.3g} s")
    if fit.uncertainty == "MCMC":
        parts.append(f"{fit.state.divergences.sum():.0f} divergences")
    is_reliable = bool(fit.converged)
    if fit.diagnostics is not None:
        parts.append(f"Pareto k {fit.diagnostics.pareto_k:.2f}")
        is_reliable &= bool(fit.diagnostics.reliable)
    return ", ".join(parts) + ("" if is_reliable else f". {fit.message}")
