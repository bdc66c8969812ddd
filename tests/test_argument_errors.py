"""A wrong value for any parameter of the array-level API raises an InputError that names it."""

import functools
import inspect
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest

import vbjax as vb
from tests import support
from vbjax.models.robust.marginals import ParametricMarginal, RobustMarginal
from vbjax.models.splines.families import FAMILIES

pytestmark = pytest.mark.unchecked_shapes

KEY = jax.random.key(0)
REGRESSION, SERIES, PANEL = support.make_regression(), support.make_var(), support.make_panel()
SPLINES = vb.SplineData(REGRESSION.y, vb.SplineDesign(smooth=REGRESSION.X[:, 1], knots=5))
COUNTS = np.random.default_rng(0).poisson(2, (6, 5))
ESTIMATES = vb.EstimateData(REGRESSION.y, np.ones(support.PERIOD_COUNT))
TABLE = pd.DataFrame({"name": ["a", "b"], "value": [1.0, 2.0]})
ONES = np.ones(3)

# The wrong values for each kind of parameter. None is skipped where it is the default.
OBJECTS = [None, object(), vb.NUTS, vb.DiD(), TABLE]
TEXT_OR_OBJECTS = [*OBJECTS, "text", "3", {"a": 1}, [["a"], 1]]
ARRAY = [*TEXT_OR_OBJECTS, len, [[1.0], [1.0, 2.0]], KEY, 1j]
SHAPED_ARRAY = [*ARRAY, np.ones((2, 2, 2, 7))]
NUMBER = [*SHAPED_ARRAY, [0.5] * 7]
PROBABILITY = [*NUMBER, 90, -0.1, np.nan]
COUNT = [*NUMBER, 2.5, True, -(10**9)]
FLAG = [*NUMBER, 2]
CHOICE = [*NUMBER, 3, np.array(["auto", "state"])]
INSTANCE = [*TEXT_OR_OBJECTS, len, 3, ONES, (ONES, ONES)]
MODEL = [None, "TVPRegression", vb.TVPRegression, vb.NUTS(), REGRESSION, TABLE, 3]
RANDOM_KEY = [*INSTANCE, 0, np.array([0, 1]), jax.random.key, jax.random.split(KEY)]
FUNCTION = [None, "text", 3, ONES, {"a": 1}, TABLE, vb.DiD(), lambda a, b, c, d, e: 0.0]
PYTREE = [None, "text", {"a": "text"}, object(), len, TABLE]
TERMS = [None, 2.5, object(), len, [[0], [0, 1]], vb.NUTS]
PREDICTORS = [None, "text", 3, {"a": 1}, [{"a": 1}], [[[0], [0, 1]]], np.array(1.0)]
CONSTRAINTS = ["text", 3, {"unknown": "positive"}, ("a", "b"), len, [0, 1]]
DTYPE = ["text", 3, object(), vb.NUTS(), [1], int]


def compute_log_density(x):
    return -(x**2).sum()


def run_numpyro_program():
    numpyro.sample("x", dist.Normal())


DENSITY = vb.LogDensity(compute_log_density, 0.5)


@functools.cache
def build_placeholder_fit(name):
    """Return a fit of the right structure, filled with ones. It is traced but not compiled."""
    model, data = {
        "regression": (vb.KoopKorobilis(False), REGRESSION),
        "var": (vb.TVPVAR(select=False), SERIES),
        "splines": (vb.SplineRegression(), SPLINES),
        "mixture": (vb.GaussianMixture(), SERIES),
        "topics": (vb.LDA(2), vb.CountData(COUNTS)),
    }[name]
    shapes = jax.eval_shape(lambda: vb.fit(model, data))
    return jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes)


class Case:
    """A callable, valid required arguments, and the wrong values for each parameter.

    A keyword maps a parameter to a list of wrong values, or to (valid value, wrong values).
    ``then`` takes what was constructed to the first call that uses it.
    """

    def __init__(self, target, then=None, /, **parameters):
        self.target, self.then = target, then or (lambda result: result)
        self.valid = {k: v[0] for k, v in parameters.items() if isinstance(v, tuple)}
        self.wrong = {k: v[1] if isinstance(v, tuple) else v for k, v in parameters.items()}
        self.signature = inspect.signature(target.__init__ if isinstance(target, type) else target)

    def call(self, **overrides):
        arguments = self.valid | overrides
        if isinstance(self.valid.get("fit"), str) and "fit" not in overrides:
            arguments["fit"] = build_placeholder_fit(self.valid["fit"])
        return self.then(self.target(**arguments))

    def get_wrong_values(self, name):
        parameter = self.signature.parameters.get(name)
        is_optional = parameter is not None and parameter.default is None
        return [value for value in self.wrong[name] if value is not None or not is_optional]


def fit_to(data):
    return lambda model: vb.fit(model, data)


def fit_with(model):
    return lambda data: vb.fit(model, data)


def assign_kind(wrong_values, names):
    return dict.fromkeys(names.split(), wrong_values)


STOPPING = {"max_steps": COUNT, "tol": NUMBER}
CHAINS = assign_kind(COUNT, "draws warmup chains") | {"tol": NUMBER}
FAMILY = {"family": CHOICE, "rank": COUNT, "draws": COUNT}
TERM_OPTIONS = {"exempt": TERMS, "variance": NUMBER, "state_variance": NUMBER}
SHRINKAGE = {
    "dynamic": FLAG,
    "volatility": (True, FLAG),
    "persistence": NUMBER,
    "volatility_drift": NUMBER,
}
UNKNOWNS = {"initial": (0.5, PYTREE), "constraints": CONSTRAINTS, "derived": FUNCTION}
Y, X = (REGRESSION.y, SHAPED_ARRAY), (REGRESSION.X, SHAPED_ARRAY)
NORMAL = (dist.Normal(), INSTANCE)
BOUND = {
    "target": (compute_log_density, FUNCTION),
    "q": NORMAL,
    "key": (KEY, RANDOM_KEY),
    "draws": COUNT,
}
DIVERGENCE = {"p": NORMAL, "q": NORMAL, "key": RANDOM_KEY, "draws": COUNT}
TOPICS = {"fit": ("topics", INSTANCE), "counts": (COUNTS, [*SHAPED_ARRAY, COUNTS[:, :2]])}
CLOSED_FORM_FIT = vb.fit(vb.DiD(), PANEL)

CASES = [
    # Data
    Case(vb.RegressionData, fit_with(vb.TVPRegression()), y=Y, X=X, valid=SHAPED_ARRAY),
    Case(vb.SeriesData, fit_with(vb.TVPVAR()), Y=(SERIES.Y, SHAPED_ARRAY), X=NUMBER, valid=NUMBER),
    Case(
        vb.PanelData,
        fit_with(vb.DiD()),
        Y=(PANEL.Y, NUMBER),
        treated=(PANEL.treated, NUMBER),
        **assign_kind(NUMBER, "valid X traits period_numbers donors unit_weights"),
        is_log=FLAG,
        most_treated=COUNT,
    ),
    Case(
        vb.EstimateData,
        fit_with(vb.RobustEB()),
        y=Y,
        se=(ESTIMATES.se, NUMBER),
        **assign_kind(NUMBER, "X weights valid"),
    ),
    Case(vb.CountData, matrix=(COUNTS, NUMBER), room=COUNT),
    Case(
        vb.SplineData,
        fit_with(vb.SplineRegression()),
        y=Y,
        mean=(SPLINES.mean, INSTANCE),
        variance=INSTANCE,
        valid=NUMBER,
    ),
    Case(
        vb.SplineDesign,
        lambda design: vb.fit(vb.SplineRegression(), vb.SplineData(REGRESSION.y, design)),
        X=[*NUMBER, 3],
        smooth=(REGRESSION.y, [*ARRAY[1:], 3]),
        groups=(np.arange(support.PERIOD_COUNT) % 2, [*ARRAY, 3]),
        knots=COUNT,
        levels=COUNT,
    ),
    # Models
    Case(
        vb.TVPRegression,
        fit_to(REGRESSION),
        select=FLAG,
        **TERM_OPTIONS,
        **assign_kind(NUMBER, "overlap slab_variance drift switches volatility_drift"),
    ),
    Case(
        vb.KoopKorobilis,
        fit_to(REGRESSION),
        standardize=FLAG,
        **TERM_OPTIONS,
        **assign_kind(NUMBER, "state_shape state_rate slab_shape slab_rate spike_ratio"),
        **assign_kind(NUMBER, "discount initial_variance"),
    ),
    Case(vb.TVPVAR, fit_to(SERIES), lags=COUNT, select=FLAG, drift=NUMBER, unknown=[1]),
    Case(vb.TrendFilter, fit_to(vb.SeriesData(REGRESSION.y)), order=COUNT, **SHRINKAGE),
    Case(vb.DynamicShrinkageRegression, fit_to(REGRESSION), **SHRINKAGE),
    Case(
        vb.SplineRegression,
        fit_to(SPLINES),
        **assign_kind(CHOICE, "family update prior"),
        **assign_kind(NUMBER, "scale shape rate"),
    ),
    Case(
        vb.EMVS,
        fit_to(REGRESSION),
        v0=SHAPED_ARRAY,
        prior=CHOICE,
        **assign_kind(NUMBER, "v1 inclusion noise start"),
    ),
    Case(
        vb.GaussianMixture,
        fit_to(SERIES),
        components=COUNT,
        variational=FLAG,
        restarts=COUNT,
        **assign_kind(NUMBER, "concentration means covariances"),
    ),
    Case(
        vb.RobustEB,
        fit_to(ESTIMATES),
        shrinkage=CHOICE,
        correction=CHOICE,
        level=PROBABILITY,
        kurtosis=NUMBER,
        margin=NUMBER,
    ),
    Case(
        vb.LDA,
        fit_to(vb.CountData(COUNTS)),
        topics=COUNT,
        alpha=NUMBER,
        eta=NUMBER,
        learn_alpha=FLAG,
    ),
    Case(vb.RiskPremiumPCA, fit_to(vb.PanelData(PANEL.Y)), factors=COUNT, gamma=NUMBER),
    Case(vb.FactorImputation, factors=COUNT, published=FLAG),
    Case(
        vb.LogDensity,
        fit_to(None),
        function=(compute_log_density, FUNCTION),
        prior=FUNCTION,
        power=NUMBER,
        **UNKNOWNS,
    ),
    Case(
        vb.EstimatedLikelihood,
        fit_to(None),
        estimator=(lambda x, key, particles: -(x**2), FUNCTION),
        prior=(compute_log_density, FUNCTION[1:]),  # None is a flat prior
        particles=COUNT,
        noise=NUMBER,
        **UNKNOWNS,
    ),
    Case(
        vb.NumPyroModel,
        fit_to(None),
        model=(run_numpyro_program, FUNCTION),
        initial=[*PYTREE, 3, {"x": None}, {"x": ONES}],
        power=NUMBER,
    ),
    Case(
        vb.Updates,
        fit_to(None),
        update=(lambda x: x / 2, FUNCTION),
        initial=(0.5, PYTREE),
        objective=FUNCTION,
        outputs=FUNCTION,
        kind=CHOICE,
    ),
    # Counterfactual estimators
    Case(vb.DiD),
    Case(vb.SyntheticDiD, intervals=CHOICE),
    Case(vb.TVPControl, seasonal_periods=["text", 1, np.nan, object(), [7, None], TABLE]),
    Case(vb.ArCo, fit_to(PANEL), penalty=NUMBER, intervals=CHOICE),
    Case(vb.AugmentedSyntheticControl, fit_to(PANEL), penalty=NUMBER),
    Case(
        vb.TROP,
        fit_to(PANEL),
        **assign_kind([*NUMBER, -1, np.nan], "lambda_unit lambda_time lambda_nn"),
        max_steps=COUNT,
    ),
    Case(vb.BART, **assign_kind(COUNT, "trees draws seed")),
    Case(vb.MatrixCompletion, fit_to(PANEL), penalty=NUMBER, max_steps=COUNT),
    Case(vb.InteractiveFixedEffects, factors=COUNT, max_steps=COUNT),
    Case(vb.BayesianSyntheticControl, fit_to(PANEL), concentration=NUMBER, max_steps=COUNT),
    Case(vb.RegressionWeights, predictors=PREDICTORS),
    Case(
        vb.SyntheticControl,
        fit_to(PANEL),
        predictors=PREDICTORS,
        window=[*INSTANCE, "ab"],
        v=NUMBER,
    ),
    Case(vb.DonorRegression, model=MODEL),
    Case(vb.DonorFactors, model=MODEL),
    Case(vb.DonorVAR, model=(vb.TVPVAR(), MODEL), donors=COUNT),
    # Methods
    Case(vb.CoordinateAscent, **STOPPING),
    Case(vb.CollapsedVB, **STOPPING),
    Case(vb.NUTS, acceptance=PROBABILITY, **CHAINS),
    Case(vb.Gibbs, thin=COUNT, **CHAINS),
    Case(vb.GaussianVI, **FAMILY, **STOPPING),
    Case(vb.BoostingVI, components=COUNT, draws=COUNT, tol=NUMBER),
    Case(
        vb.StochasticVI,
        optimizer=[*INSTANCE, optax.adam, optax.lbfgs(), optax.polyak_sgd()],
        gradient=CHOICE,
        samples=COUNT,
        batch_size=COUNT,
        **FAMILY,
        **STOPPING,
    ),
    Case(vb.robbins_monro, **assign_kind(NUMBER, "rate delay decay")),
    # Functions
    Case(
        vb.fit,
        model=(vb.TVPRegression(), MODEL),
        data=(REGRESSION, [*INSTANCE, PANEL, vb.RegressionData]),
        method=INSTANCE,
        key=RANDOM_KEY,
        init=[*INSTANCE, CLOSED_FORM_FIT],
        dtype=DTYPE,
    ),
    Case(
        vb.forecast,
        fit=("var", [*INSTANCE, CLOSED_FORM_FIT]),
        X=(2, [*NUMBER, 2.5]),
        given=[*INSTANCE, {0: None}, {0: "text"}, {0: ONES}],
        key=RANDOM_KEY,
        draws=COUNT,
    ),
    Case(
        vb.impulse_responses,
        fit=("var", [*INSTANCE, CLOSED_FORM_FIT]),
        horizon=COUNT,
        at=[*COUNT, [], [0, "a"]],
        key=RANDOM_KEY,
        draws=COUNT,
    ),
    Case(
        vb.simultaneous_band,
        fit=("regression", INSTANCE),
        name=("coef", CHOICE),
        level=PROBABILITY,
        key=RANDOM_KEY,
        draws=COUNT,
    ),
    Case(
        vb.predict,
        fit=("splines", [*INSTANCE, CLOSED_FORM_FIT]),
        mean=(SPLINES.mean, INSTANCE),
        variance=INSTANCE,
    ),
    Case(vb.memberships, fit=("mixture", [*INSTANCE, CLOSED_FORM_FIT]), Y=(SERIES.Y, [*NUMBER, 3])),
    Case(vb.topic_shares, **TOPICS),
    Case(vb.perplexity, **TOPICS, held_out=NUMBER),
    Case(vb.coherence, **TOPICS, words=COUNT),
    Case(
        vb.stream_topics,
        model=(vb.LDA(2), MODEL),
        batches=([COUNTS], INSTANCE),
        passes=COUNT,
        key=RANDOM_KEY,
        dtype=DTYPE,
    ),
    Case(
        vb.smooth,
        y=Y,
        X=X,
        **assign_kind((1.0, NUMBER), "variance state_variance initial_variance"),
        transition=NUMBER,
        initial_mean=NUMBER,
        form=CHOICE,
        dtype=DTYPE,
    ),
    Case(
        vb.particle_filter,
        key=(KEY, RANDOM_KEY),
        y=(ONES, [*ARRAY, 3]),
        start=(lambda key, count: jnp.zeros(count), FUNCTION),
        move=(lambda key, states: states, FUNCTION),
        log_density=(lambda y, states: states, FUNCTION),
        particles=(4, COUNT),
    ),
    Case(vb.approximation, fit=[*INSTANCE, CLOSED_FORM_FIT]),
    Case(vb.elbo, **BOUND, data=[ONES]),
    Case(vb.renyi_bound, **BOUND, alpha=(0.5, NUMBER), data=[ONES]),
    Case(vb.kl_divergence, **DIVERGENCE),
    Case(vb.renyi_divergence, **DIVERGENCE, alpha=(0.5, NUMBER)),
    Case(
        vb.pac_bayes_bound,
        risk=(ONES, ARRAY),
        kl=(1.0, NUMBER),
        n=(10, NUMBER),
        alpha=(0.5, PROBABILITY),
        epsilon=PROBABILITY,
    ),
    Case(vb.robust_critical_value, m2=(ONES, ARRAY), kappa=NUMBER, alpha=PROBABILITY),
    Case(vb.worst_case_coverage, m2=(ONES, ARRAY), kappa=(3, NUMBER), critical=(2, NUMBER)),
    Case(
        vb.rolling_factors,
        Y=(PANEL.Y, NUMBER),
        gammas=[*SHAPED_ARRAY, 3],
        factors=(1, COUNT),
        window=(8, COUNT),
        dtype=DTYPE,
    ),
    Case(
        vb.simulate_tvp,
        key=(KEY, RANDOM_KEY),
        periods=COUNT,
        predictors=COUNT,
        correlation=PROBABILITY,
    ),
    Case(
        vb.replicate,
        function=(jax.random.normal, FUNCTION),
        key=(KEY, RANDOM_KEY),
        replications=(2, COUNT),
        batch_size=COUNT,
        progress=FLAG,
        return_failed=FLAG,
    ),
    Case(vb.enable_cache, directory=[3, True, ["a"], object(), len]),
    Case(vb.tidy, fit=(CLOSED_FORM_FIT, INSTANCE), level=PROBABILITY),
    Case(vb.compare, fit=(CLOSED_FORM_FIT, INSTANCE), reference=(CLOSED_FORM_FIT, INSTANCE)),
    Case(vb.to_datatree, fit=(CLOSED_FORM_FIT, INSTANCE), draws=COUNT, seed=[*NUMBER, 2.5]),
    # Methods of results, and the exported modules
    Case(CLOSED_FORM_FIT.posterior.sample, key=(KEY, RANDOM_KEY), draws=(2, COUNT)),
    Case(CLOSED_FORM_FIT.posterior.__getitem__, name=CHOICE),
    Case(
        vb.Smoothed(*[np.ones((2, 2))] * 3, ONES[:2], np.ones(()), None, "state").sample,
        key=(KEY, RANDOM_KEY),
        draws=(2, COUNT),
    ),
    Case(
        vb.marginals.Normal,
        mean=(ONES, [*TEXT_OR_OBJECTS, [1.0]]),
        variance=(ONES, TEXT_OR_OBJECTS),
    ),
    Case(vb.distributions.Z, a=(ONES, ARRAY), b=(1, NUMBER), loc=NUMBER, scale=NUMBER),
    Case(vb.distributions.InvertedBeta, a=(ONES, ARRAY), b=(1, NUMBER)),
    Case(vb.distributions.ThreeParameterBeta, a=(ONES, ARRAY), b=(1, NUMBER), scale=(1, NUMBER)),
    Case(vb.distributions.PolyaGamma, b=(ONES, ARRAY), c=NUMBER),
    Case(vb.distributions.Z(1, 1).sample, key=(KEY, RANDOM_KEY), sample_shape=[3, "text"]),
]

MARGINALS = [
    *(
        getattr(vb.marginals, name)(ONES / 2, ONES / 9)
        for name in ["Normal", "Estimate", "LogNormal", "Share", "Beta"]
    ),
    vb.marginals.Covariance(np.eye(3), np.eye(3)),
    vb.marginals.Bernoulli(ONES / 2),
    vb.marginals.StudentT(ONES, ONES, np.array(5.0)),
    vb.marginals.Empirical.from_draws(np.eye(3)),
    RobustMarginal(ONES, ONES, ONES, np.array(0.3)),
    ParametricMarginal(ONES, ONES, ONES, np.array(0.3)),
]
PREDICTION = vb.Prediction(MARGINALS[0], MARGINALS[0], FAMILIES["gaussian"])
RESULT_METHODS = {
    **assign_kind(
        {"level": PROBABILITY}, "interval mean_interval sd_interval compute_worst_case_coverage"
    ),
    "quantile": {"probability": [*ARRAY, 90, np.nan]},
    "log_density": {"values": NUMBER},
    "transform_normal_draws": {"normal_draws": NUMBER},
    "cdf": {"y": NUMBER},
}
CASES += [
    Case(getattr(result, method), **parameters)
    for result in [*MARGINALS, PREDICTION]
    for method, parameters in RESULT_METHODS.items()
    if hasattr(result, method)
]
CASES += [
    Case(marginal.sample, key=(KEY, RANDOM_KEY), draws=(2, COUNT))
    for marginal in MARGINALS
    if type(marginal).__name__ in ("Estimate", "LogNormal", "Bernoulli", "Empirical")
]
RETURN_TYPES = {"Fit", "Prediction", "Smoothed", "Status"}  # users do not construct these


def get_case_name(case):
    owner = getattr(case.target, "__self__", None)
    return f"{type(owner).__name__}." * (owner is not None) + case.target.__name__


@pytest.mark.parametrize(
    ("case", "name"),
    [
        pytest.param(case, name, id=f"{get_case_name(case)}-{name}")
        for case in CASES
        for name in case.wrong
    ],
)
@pytest.mark.filterwarnings("ignore:A JAX array is being set as static")
def test_wrong_value_raises_input_error_that_names_the_parameter(case, name):
    for value in case.get_wrong_values(name):
        with pytest.raises(vb.InputError) as caught:
            case.call(**{name: value})
        message = str(caught.value)
        assert re.search(rf"\b{name}\b", message), (value, message)
        assert "\n" not in message, value


def test_every_exported_callable_and_parameter_has_a_case():
    cases = {case.target: case for case in CASES if not hasattr(case.target, "__self__")}
    for name in set(vb.__all__) - RETURN_TYPES:
        target = getattr(vb, name)
        if not callable(target) or target.__module__ in vb.__lazy_modules__:
            continue  # the dataframe functions are in tests/dataframe/test_argument_errors.py
        if isinstance(target, type) and issubclass(target, Exception):
            continue
        assert target in cases, name
        parameters = cases[target].signature.parameters.values()
        expected = {p.name for p in parameters if p.kind != p.VAR_KEYWORD} - {"self"}
        assert expected <= cases[target].wrong.keys(), name


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vb.fit(vb.DiD, PANEL), r"as in vb\.DiD\(\); got the class DiD"),
        (lambda: vb.fit(REGRESSION, vb.TVPRegression()), "got an object of type RegressionData"),
        (lambda: vb.fit(DENSITY, method=vb.GaussianVI), r"as in vb\.GaussianVI\(\)"),
        (lambda: vb.fit(vb.DiD(), TABLE), r"not to DataFrame\. Pass data=vb\.PanelData"),
        (lambda: vb.simulate_tvp(42), r"such as jax\.random\.key\(0\); got 42\."),
        (lambda: vb.LDA("20"), r"a whole number from 1 to 5,000; got '20'\."),
        (
            lambda: vb.fit(DENSITY, ONES),
            r"function of \(parameters, data\); got a function of \(x\)",
        ),
        (lambda: vb.forecast(SimpleNamespace(fit=CLOSED_FORM_FIT), 1), r"pass result\.fit"),
    ],
)
def test_message_has_the_received_value_and_the_remedy(call, message):
    with pytest.raises(vb.InputError, match=message):
        call()


def test_batch_of_fits_is_refused():
    batch = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), build_placeholder_fit("regression"))
    with pytest.raises(vb.InputError, match=r"got a batch of shape \(2,\)"):
        vb.forecast(batch, REGRESSION.X[:1])


@pytest.mark.parametrize(
    "call",
    [
        lambda function: vb.fit(vb.LogDensity(function, 0.0)),
        lambda function: vb.fit(vb.Updates(function, 0.0)),
        lambda function: vb.replicate(function, KEY, 2),
        lambda function: vb.elbo(function, dist.Normal(), KEY),
    ],
)
def test_error_inside_a_users_function_propagates(call):
    def raise_type_error(_):
        raise TypeError("raised by the user")

    with pytest.raises(TypeError, match="raised by the user"):
        call(raise_type_error)
