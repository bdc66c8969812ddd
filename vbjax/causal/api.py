"""The dataframe entry points: `vb.counterfactual` and `vb.compare_methods`."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, cast

from jaxtyping import PRNGKeyArray

from vbjax.causal.base import AbstractCounterfactualEstimator
from vbjax.causal.estimators.arco import ArCo
from vbjax.causal.estimators.did import DiD, SyntheticDiD
from vbjax.causal.estimators.donor_regression import wrap_model
from vbjax.causal.estimators.interactive_fixed_effects import InteractiveFixedEffects
from vbjax.causal.estimators.matrix_completion import MatrixCompletion
from vbjax.causal.estimators.synthetic_control import SyntheticControl
from vbjax.causal.frame.preparation import warn_of_exclusions
from vbjax.causal.frame.reading import PanelArguments, read_panel
from vbjax.causal.frame.treatment import TreatmentArguments
from vbjax.causal.result.placebos import compute_pooled_rmse, fit_placebos
from vbjax.causal.result.ranking import Ranking, build_ranking
from vbjax.causal.result.study import Study, fit_study
from vbjax.causal.tvp_control.model import TVPControl
from vbjax.data import PanelData
from vbjax.errors import InputError
from vbjax.inference.fit import require_method, require_model
from vbjax.inference.model import AbstractMethod, AbstractModel
from vbjax.validation import require_instance, require_level

DEFAULT_METHODS = (
    TVPControl,
    SyntheticDiD,
    SyntheticControl,
    MatrixCompletion,
    InteractiveFixedEffects,
    ArCo,
    DiD,
)


def resolve_estimator(method: AbstractModel | None) -> AbstractCounterfactualEstimator:
    """Return the estimator that the argument `method` stands for."""
    model = TVPControl() if method is None else wrap_model(method)
    require_model(model, PanelData, name="method")
    require_instance("method", model, AbstractCounterfactualEstimator, "a counterfactual estimator")
    return cast(AbstractCounterfactualEstimator, model)


def counterfactual(
    data: Any,
    outcome: Hashable,
    unit: Hashable | None = None,
    time: Hashable | None = None,
    *,
    treatment: Hashable | None = None,
    first_treated: Hashable | None = None,
    treated: Hashable | Sequence[Hashable] | None = None,
    start: Hashable | None = None,
    end: Hashable | None = None,
    donors: Hashable | Sequence[Hashable] | None = None,
    covariates: Hashable | Sequence[Hashable] = (),
    unit_weights: Hashable | None = None,
    cluster: Hashable | None = None,
    transform: str | None = None,
    outcome_is_log: bool = False,
    method: AbstractModel | None = None,
    level: float = 0.9,
    sampler: AbstractMethod | None = None,
    key: PRNGKeyArray | None = None,
) -> Study:
    """Estimate the treated units' untreated outcomes, and the effect of the treatment.

    Units that cannot be used are left out, and one warning lists them with the reasons.

    Parameters
    ----------
    data : pandas or polars DataFrame
        A long table, with one row for each unit and period; or a wide one, with one row for each
        period and one column for each series. The rows may be in any order. It is not modified.
    outcome : str
        The outcome column. In a wide table it is the treated series.
    unit : str, optional
        The column of units. Omit it for a wide table.
    time : str, optional
        The column of periods. By default, a wide table's one column of dates.
    treatment : str, optional
        A column that is 1 or True in the treated rows. The treatment may end and recur.
    first_treated : str, optional
        A column with each unit's first treated period, which is 0 or empty if it has none.
    treated : label or list of labels, optional
        The treated units of a long table. Pass it with `start`.
    start, end : period label, optional
        The first and the last treated period. The periods after `end` are reported as carry-over.
    donors : list, optional
        The units, or the columns of a wide table, that may serve as controls while they are
        untreated. By default all for `TVPControl`, and otherwise the never-treated ones if there
        are any. An empty list gives an interrupted time series.
    covariates : str or list of str, default ()
        Numeric columns that affect the outcome, and that the treatment does not affect.
        `TVPControl` also takes columns that are equal for all units, such as holidays.
    unit_weights : str, optional
        A column, such as population, that weights the treated rows in every average effect.
    cluster : str, optional
        A column that groups the units whose errors are correlated, such as the state of a county.
        It changes the intervals, and not the estimates.
    transform : {"log"}, optional
        Model the outcome's logarithm, and report the effects in the outcome's units.
    outcome_is_log : bool, default False
        Whether the outcome is already a logarithm, so that the relative effect is `exp(att) - 1`.
    method : estimator, default TVPControl()
        A counterfactual estimator, such as `vb.SyntheticDiD()`; or a time-varying regression, a
        `TVPVAR` or a `FactorImputation`.
    level : float, default 0.9
        The coverage of every interval.
    sampler : NUTS, optional
        Fits `TVPControl` or `BayesianSyntheticControl` by MCMC instead of variational Bayes.
    key : PRNG key, optional
        The random key of `sampler`.

    Returns
    -------
    Study
        The estimates, with their summary, plots and robustness checks.

    Raises
    ------
    InputError
        If the panel or an option is invalid. The message names the column, unit or date.

    Examples
    --------
    >>> import vbjax as vb
    >>> panel = vb.datasets.prop99()
    >>> study = vb.counterfactual(
    ...     panel, "cigsale", "state", "year", treated="California", start=1989, method=vb.DiD()
    ... )
    >>> round(study.att, 2)
    -27.35
    """
    estimator = resolve_estimator(method)
    require_method(sampler, "sampler")
    require_level(level)
    arguments = PanelArguments(
        outcome,
        unit,
        time,
        covariates=covariates,
        traits=estimator.trait_names,
        donors=donors,
        unit_weights=unit_weights,
        cluster=cluster,
        transform=transform,
        outcome_is_log=outcome_is_log,
    )
    treatment_arguments = TreatmentArguments(treatment, first_treated, treated, start, end)
    panel = read_panel(data, arguments, treatment_arguments)
    study = fit_study(estimator, panel, level, sampler, key)
    warn_of_exclusions(study.panel)
    return study


def _name_methods(
    methods: AbstractModel | Iterable[AbstractModel] | Mapping[str, AbstractModel],
) -> dict[str, AbstractModel]:
    if isinstance(methods, Mapping):
        return {str(name): method for name, method in methods.items()}
    method_list = list(methods) if isinstance(methods, Iterable) else [methods]
    names = [str(getattr(method, "name", type(method).__name__)) for method in method_list]
    named = dict(zip(names, method_list, strict=True))
    if len(named) < len(method_list):
        raise InputError("Two methods have one name. Name them: methods={'name': method, ...}.")
    return named


def compare_methods(
    data: Any,
    outcome: Hashable,
    unit: Hashable | None = None,
    time: Hashable | None = None,
    *,
    methods: Iterable[AbstractModel] | Mapping[str, AbstractModel] | None = None,
    most_placebos: int = 50,
    **options: Any,
) -> Ranking:
    """Rank estimators by their post-treatment RMSE on the same placebo donors.

    Parameters
    ----------
    data : pandas or polars DataFrame
        A long or a wide table.
    outcome, unit, time : str
        The columns, as in `vb.counterfactual`.
    methods : list or dict of estimators, optional
        A dict gives each its name. By default `TVPControl`, `SyntheticDiD`, `SyntheticControl`,
        `MatrixCompletion`, `InteractiveFixedEffects`, `ArCo` and `DiD`, omitting any that does not
        support the panel.
    most_placebos : int, default 50
        The maximum number of placebo donors, which are sampled at even quantiles of their level.
    **options : dict
        The other arguments of `vb.counterfactual`, such as `treatment`.

    Returns
    -------
    Ranking
        Each estimator's placebo RMSE, estimate and `Study`.

    Examples
    --------
    >>> import vbjax as vb
    >>> panel = vb.datasets.prop99()
    >>> methods = [vb.DiD(), vb.SyntheticDiD()]
    >>> ranking = vb.compare_methods(
    ...     panel, "cigsale", "state", "year", treatment="treated", methods=methods
    ... )
    >>> ranking.table.set_index("method")["placebo_rmse"].round(1).to_dict()
    {'SyntheticDiD': 11.4, 'DiD': 18.3}
    """
    uses_defaults = methods is None
    if methods is None:
        methods = [estimator_type() for estimator_type in DEFAULT_METHODS]
    named_methods = _name_methods(methods)
    if not named_methods:
        raise InputError("methods is empty.")
    studies: dict[str, Study] = {}
    placebo_rmse: dict[str, float] = {}
    refused: dict[str, str] = {}
    for name, method in named_methods.items():
        try:
            study = counterfactual(data, outcome, unit, time, method=method, **options)
        except InputError as error:
            # An error from the first default, TVPControl, is taken to be about the input.
            if not uses_defaults or not studies:
                raise
            refused[name] = str(error)
            continue
        placebo_units, placebo_errors = fit_placebos(study, most_placebos)
        studies[name] = study
        placebo_rmse[name] = compute_pooled_rmse(study, placebo_errors)
    return build_ranking(studies, placebo_rmse, refused, len(placebo_units))
