"""`vb.publication_effect`: the entry point of the study."""

from typing import Any

from vbjax.applications.publication.counterfactuals import (
    estimate_by_factors,
    estimate_by_tvp_control,
)
from vbjax.applications.publication.design import EVENT_COLUMNS, build_event_design
from vbjax.applications.publication.frame import MAX_SIGNALS, read_anomalies
from vbjax.applications.publication.result import EventEstimates, PublicationStudy
from vbjax.models.factors.imputation import FactorImputation
from vbjax.validation import require_count, require_level

MAX_HORIZON = 200


def publication_effect(
    returns: Any,
    signals: Any,
    *,
    horizon: int = 10,
    least_controls: int = 20,
    factors: int | None = None,
    level: float = 0.9,
) -> PublicationStudy:
    """Estimate the effect of publication on the returns of stock market anomalies.

    Signals that are not yet published are the controls. The counterfactual returns are imputed by
    `FactorImputation` and by `TVPControl`. A second analysis dates the event at the end of each
    signal's original sample, to separate selection from publication.

    Parameters
    ----------
    returns : dataframe
        Monthly long-short returns. Either a long table with `signalname`, `date`, `ret` and
        optionally `port`, as from `openassetpricing`'s `dl_port`; or a wide table with `date` and
        a column for each signal.
    signals : dataframe
        One row for each signal, with `Acronym`, `Year`, `SampleStartYear` and `SampleEndYear`, as
        from `dl_signal_doc`; or with `signal`, `pub_year`, `sample_start` and `sample_end`.
    horizon : int, default 10
        Maximum number of years after an event for which effects are estimated.
    least_controls : int, default 20
        Minimum number of untreated signals in every month of a year that is used; at least 3.
    factors : int, optional
        Number of factors in `FactorImputation`; by default selected from the data.
    level : float, default 0.9
        Confidence level of every interval.

    Returns
    -------
    PublicationStudy
        Average effects, event studies and each signal's counterfactual returns.

    References
    ----------
    Chen, A. Y. and Zimmermann, T. (2022). Open source cross-sectional asset pricing. Critical
    Finance Review 11(2), 207-264.

    Borusyak, K., Jaravel, X. and Spiess, J. (2024). Revisiting event-study designs: robust and
    efficient estimation. Review of Economic Studies 91(6), 3253-3285.

    Examples
    --------
    >>> import vbjax as vb
    >>> returns, signals = vb.simulate_anomalies(signals=16, effect=-3)
    >>> study = vb.publication_effect(returns, signals, horizon=3, least_controls=5)
    >>> effects = study.averages.query("event == 'publication'").set_index("method")["effect"]
    >>> round(effects["factors"])
    -3
    """
    require_count("horizon", horizon, MAX_HORIZON)
    require_count("least_controls", least_controls, MAX_SIGNALS, min_value=3)
    require_level(level)
    model = FactorImputation(factors)
    anomalies = read_anomalies(returns, signals)
    designs = {
        event: build_event_design(anomalies, column, horizon, least_controls)
        for event, column in EVENT_COLUMNS.items()
    }
    event_estimates = {}
    for event, design in designs.items():
        factor_effects, factor_count = estimate_by_factors(design, model)
        premium = factor_effects.build_pooler(design, level).estimate_slope(design.in_sample)
        effects_by_method = {
            "factors": factor_effects,
            "TVPControl": estimate_by_tvp_control(design, least_controls, premium),
        }
        event_estimates[event] = EventEstimates(design, effects_by_method, factor_count)
    return PublicationStudy(anomalies, event_estimates, level)
