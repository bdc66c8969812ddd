"""`vb.tabulate_results`: several studies in one table."""

import math
from collections.abc import Iterable, Mapping

from vbjax.causal.result.study import Study
from vbjax.dataframe.result_table import ResultTable
from vbjax.dataframe.summary import format_percent
from vbjax.errors import build_argument_error
from vbjax.validation import require_count

MAX_RESULTS = 100
MAX_DECIMALS = 12
# By default a column has as many decimals as show this many digits of its standard error.
STANDARD_ERROR_DIGITS = 3


def _describe_estimates(study: Study, decimals: int | None) -> dict[str, str]:
    if decimals is None:
        magnitude = math.floor(math.log10(study.standard_error))
        decimals = min(max(STANDARD_ERROR_DIGITS - 1 - magnitude, 0), MAX_DECIMALS)
    number = f"{{:z,.{decimals}f}}".format
    estimates = study.tidy().set_index("term")
    level = format_percent(study.level)
    cells = {
        "Average effect": number(study.att),
        "Standard error": f"({number(study.standard_error)})",
        f"{level} lower": number(study.att_interval[0]),
        f"{level} upper": number(study.att_interval[1]),
        "p-value": "<0.001" if study.p_value < 0.001 else f"{study.p_value:.3f}",
    }
    is_log = study.panel.outcome_is_log
    cells["exp(effect) - 1" if is_log else "Effect / counterfactual"] = (
        f"{study.relative_effect:z,.1%}"
    )
    if "carry_over" in estimates.index:
        carry_over = estimates.loc["carry_over"]
        cells["Average carry-over"] = number(carry_over["estimate"])
        cells["Carry-over standard error"] = f"({number(carry_over['standard_error'])})"
    return cells


def _describe_sample(study: Study) -> dict[str, str]:
    panel, assignment = study.panel, study.assignment
    counts = {
        "Treated units": assignment.treated.sum(),
        "Donors": assignment.donors.sum(),
        "Periods": len(panel.times),
        "Observations": panel.data.observed.sum(),
    }
    if panel.clusters is not None:
        counts["Clusters"] = len(set(panel.clusters))
    return {name: f"{count:,}" for name, count in counts.items()}


def _build_block(columns: list[dict[str, str]]) -> list[list[str]]:
    """Return a row for each label of any column, after the labels that precede it there."""
    labels: list[str] = []
    for column in columns:
        position = 0
        for label in column:
            if label not in labels:
                labels.insert(position, label)
            position = labels.index(label) + 1
    return [[label, *(column.get(label, "") for column in columns)] for label in labels]


def tabulate_results(
    results: Iterable[Study] | Mapping[str, Study], *, decimals: int | None = None
) -> ResultTable:
    """Tabulate the estimates, standard errors, intervals and sample sizes of several studies.

    Parameters
    ----------
    results : list or dict of Study
        One column each. A dict, such as `ranking.studies`, gives the columns' headings.
    decimals : int, optional
        The decimals of the effects. By default, enough for three digits of each standard error.

    Returns
    -------
    ResultTable
        Text, with `to_latex()` and `to_html()`.

    Examples
    --------
    >>> import vbjax as vb
    >>> panel = vb.datasets.prop99()
    >>> studies = [
    ...     vb.counterfactual(panel, "cigsale", "state", "year", treatment="treated", method=method)
    ...     for method in (vb.DiD(), vb.SyntheticDiD())
    ... ]
    >>> print(vb.tabulate_results(studies, decimals=2).splitlines()[5].split())
    ['Average', 'effect', '-27.35', '-15.61']
    """
    if isinstance(results, Mapping):
        names, studies = list(map(str, results)), list(results.values())
    else:
        studies = list(results) if isinstance(results, Iterable) else [results]
        names = [f"({number})" for number in range(1, len(studies) + 1)]
    for study in studies:
        if not isinstance(study, Study):
            raise build_argument_error("Each of results", "a result of vb.counterfactual", study)
    require_count("The number of results", len(studies), MAX_RESULTS)
    if decimals is not None:
        require_count("decimals", decimals, MAX_DECIMALS, min_value=0)

    headings = [["", *names], ["Outcome", *(study.panel.outcome for study in studies)]]
    if (methods := [study.method.name for study in studies]) != names:
        headings.append(["Method", *methods])
    blocks = [
        _build_block([_describe_estimates(study, decimals) for study in studies]),
        _build_block([_describe_sample(study) for study in studies]),
    ]
    notes = ["Average effects on the treated. Donors are never treated within the sample."]
    for name, study in zip(names, studies, strict=True):
        options = [f"{option.lower()} {column}" for option, column in study.panel.options.items()]
        options += ["modelled in logs"] * study.panel.data.is_log
        options += ["published intervals"] * (getattr(study.method, "intervals", "") == "published")
        notes += [f"{name}: {', '.join(options)}."] * bool(options)
    return ResultTable(headings, blocks, " ".join(notes))
