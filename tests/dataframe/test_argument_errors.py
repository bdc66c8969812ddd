"""A wrong argument to a dataframe function or a result's method raises `InputError`."""

import functools
import inspect

import numpy as np
import pandas as pd
import pytest

import vbjax as vb
from vbjax.dataframe.summary import AbstractSummarized

pytestmark = pytest.mark.unchecked_shapes

RNG = np.random.default_rng(0)
SERIES = pd.DataFrame(RNG.normal(size=(48, 4)), columns=list("yabc")).assign(
    se=0.5, date=pd.period_range("1990Q1", periods=48, freq="Q")
)
PANEL = vb.datasets.prop99().query("state < 'I'")
COLUMNS = {"outcome": "cigsale", "unit": "state", "time": "year"}
TEXTS = pd.DataFrame({"text": ["prices rise fast", "output falls again"] * 6, "date": range(12)})
FRED = pd.DataFrame({"sasdate": ["transform", "2000-01-01", "2000-02-01"], "x": [1, 2, 3]})
RETURNS, SIGNALS = vb.simulate_anomalies(signals=16)
WRONG_VALUES = [
    "wrong",
    ["wrong", "names"],
    [["nested"]],
    {"wrong": 1},
    -1.5,
    None,
    vb.TVPRegression,
    object(),
    np.zeros((2, 2)),
    pd.Series([1.5, 2.5]),
    pd.DataFrame({"wrong": [1.5, 2.5]}),
]


@functools.cache
def build_corpus():
    return vb.corpus(TEXTS, "text", "date")


def bind_estimate(model, formula=None, data=SERIES, **options):
    return functools.partial(vb.estimate, model=model, data=data, formula=formula, **options)


def bind_study(function, **options):
    return functools.partial(function, data=PANEL, **COLUMNS, **options)


def bind_index(function, **options):
    return functools.partial(function, corpus=build_corpus(), **options)


CALLS = {
    "regression": bind_estimate(vb.KoopKorobilis(), "y ~ lag(y) + lag(a) + lag(b)"),
    "var": bind_estimate(vb.TVPVAR(), ["y", "a"]),
    "trend": bind_estimate(vb.TrendFilter(), "y", method=vb.CoordinateAscent()),
    "splines": bind_estimate(vb.SplineRegression(), "y ~ s(a)"),
    "selection": bind_estimate(vb.EMVS(), "y ~ a + b"),
    "mixture": bind_estimate(vb.GaussianMixture(), "y"),
    "robust": bind_estimate(vb.RobustEB(), "y ~ a", se="se"),
    "topics": bind_estimate(vb.LDA(2), "text", TEXTS, time="date"),
    "premium": bind_estimate(vb.RiskPremiumPCA(1), list("yabc")),
    "imputation": bind_estimate(
        vb.FactorImputation(1), "cigsale", PANEL, unit="state", time="year"
    ),
    "counterfactual": bind_study(vb.counterfactual, treatment="treated", method=vb.DiD()),
    "start": bind_study(vb.counterfactual, treated="California", start=1989, method=vb.DiD()),
    "compare_methods": bind_study(vb.compare_methods, treatment="treated", methods=[vb.DiD()]),
    "backtest": functools.partial(
        vb.backtest, model=vb.KoopKorobilis(), data=SERIES, formula="y ~ a", start="2001Q1"
    ),
    "transform_fred": functools.partial(vb.transform_fred, data=FRED),
    "corpus": functools.partial(vb.corpus, table=TEXTS, text="text", time="date"),
    "from_counts": functools.partial(vb.Corpus.from_counts, counts=np.eye(2), terms=["a", "b"]),
    "cosine_index": bind_index(vb.cosine_index, reference="prices"),
    "negative_share": bind_index(vb.negative_share, subject="output", negative="falls"),
    "topic_index": bind_index(
        vb.topic_index, dictionary="prices", model=vb.LDA(2), real_time=False
    ),
    "publication_effect": functools.partial(
        vb.publication_effect,
        returns=RETURNS,
        signals=SIGNALS,
        least_controls=5,
        horizon=2,
        factors=1,
    ),
    "simulate_anomalies": functools.partial(vb.simulate_anomalies, signals=2),
}
# Valid values for the parameters of methods that have no default.
REQUIRED_ARGUMENTS = {
    "draws": 2,
    "start": 1985,
    "documents": ["prices rise"],
    "texts": ["prices rise"],
    "entries": ["prices"],
    "threshold": 0.0,
    "name": "factors",
}
INTERNAL_METHODS = {"build_output_table", "select_labelled_entries", "bands", "of", "from_counts"}


def find_raw_exceptions(call):
    """Try each wrong value for each parameter, and describe what raises a foreign exception."""
    failures = []
    for parameter in inspect.signature(call).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            continue
        for value in WRONG_VALUES:
            if value is None and parameter.default is None:
                continue
            try:
                call(**{parameter.name: value})
            except vb.InputError:
                pass
            except Exception as error:
                failures.append(f"{parameter.name}={value!r:.20}: {error!r:.80}")
    return failures


@pytest.mark.parametrize("name", CALLS)
def test_no_foreign_exception_escapes(name):
    result = CALLS[name]()
    failures = find_raw_exceptions(CALLS[name])
    if isinstance(result, AbstractSummarized | vb.Corpus):
        for method_name, _ in inspect.getmembers(type(result), inspect.isfunction):
            if method_name.startswith("_") or method_name in INTERNAL_METHODS:
                continue
            method = getattr(result, method_name)
            parameters = inspect.signature(method).parameters.values()
            required = {
                p.name: REQUIRED_ARGUMENTS[p.name] for p in parameters if p.default is p.empty
            }
            call = functools.partial(method, **required)
            failures += [f"{method_name}: {failure}" for failure in find_raw_exceptions(call)]
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        (
            "counterfactual",
            {"outcome": ["cigsale", "beer"]},
            "outcome must be the name of one column",
        ),
        ("counterfactual", {"treatment": PANEL["treated"]}, "treatment must be the name of one"),
        ("counterfactual", {"method": "did"}, "method must be a model, built with brackets"),
        ("counterfactual", {"sampler": vb.NUTS}, r"sampler must be .* as in vb.NUTS\(\)"),
        ("start", {"start": [1989, 1990]}, "start must be one date, such as 2000"),
        ("start", {"treated": {"California": 1989}}, "use first_treated="),
        ("regression", {"model": vb.EMVS}, r"as in vb.EMVS\(\)"),
        ("regression", {"model": SERIES}, "model must be a model"),
        ("regression", {"formula": ["y", "a"]}, "formula must be text"),
        ("regression", {"data": "macro.csv"}, "pd.read_csv"),
    ],
)
def test_the_message_names_the_parameter_and_the_remedy(name, arguments, message):
    with pytest.raises(vb.InputError, match=message):
        CALLS[name](**arguments)
