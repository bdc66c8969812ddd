"""The time-varying regressions on simulated data: `python -m benchmarks.accuracy [ablation]`."""

import contextlib
import dataclasses
import sys
import warnings
from unittest import mock

import jax
import numpy as np

import vbjax as vb
from benchmarks.common import print_table, simulate_tvp_design
from benchmarks.designs import DESIGNS, simulate_collinear_pair
from vbjax.models.tvp_regression import elbo, proposals, search

MODELS = {
    "TVPRegression": vb.TVPRegression(),
    "KoopKorobilis": vb.KoopKorobilis(),
    "as published": vb.KoopKorobilis(standardize=False),
}
SCORES = ["MSD", "F1", "covers active", "covers variance", "converged"]


def patch_search(**constants):
    return [mock.patch.object(search, "CONFIG", dataclasses.replace(search.CONFIG, **constants))]


ABLATIONS = {
    "nothing": [],
    "restarts": patch_search(max_rounds=1),
    "rejected predictors in a restart": patch_search(restart_candidates=0),
    "the ridge screening": patch_search(min_t_statistic=np.inf),
    "the constrained stage": [mock.patch.object(search, "CONSTRAINED", search.UNCONSTRAINED)],
    "small initial variances": patch_search(initial_state_ratio=1, initial_volatility_ratio=1),
    "the state multipliers": patch_search(state_multipliers=(1.0,)),
    "the dates' entropy": [mock.patch.object(m, "DATE_ENTROPY", 0.0) for m in (elbo, proposals)],
}


def compute_scores(model, truth):
    fit = vb.fit(model, vb.RegressionData(truth["y"], truth["X"]))
    selected = np.asarray(fit.posterior["inclusion"].mean) > 0.5
    active = truth["active"]

    def is_covered(name):
        lower, upper = map(np.asarray, fit.posterior[name].interval(0.9))
        return (lower < truth[name]) & (truth[name] < upper)

    return (
        ((fit.posterior["coef"].mean - truth["coef"]) ** 2).mean(),
        2 * (selected & active).sum() / (selected.sum() + active.sum()),
        is_covered("coef")[active].mean(),
        is_covered("variance").mean() if "variance" in truth else np.nan,
        fit.converged,
    )


def run_published_design():
    for terms, correlation in [(50, 0), (200, 0), (50, 0.7), (200, 0.7), (5, 0)]:
        for seeds in (range(10), range(1000, 1050)):
            truths = [simulate_tvp_design(seed, 200, terms, correlation) for seed in seeds]
            for name, model in MODELS.items():
                runs = [compute_scores(model, truth) for truth in truths]
                yield terms, correlation, seeds, name, *np.mean(runs, axis=0)


def run_other_designs():
    for design, build_design in DESIGNS.items():
        truths = [build_design(np.random.default_rng(seed)) for seed in range(1000, 1030)]
        for name, model in MODELS.items():
            yield design, name, *np.mean([compute_scores(model, truth) for truth in truths], axis=0)


def run_forecasts():
    for name, model in list(MODELS.items())[:2]:

        def run_replication(key, model=model):
            data = vb.simulate_tvp(key, 204, 50).data
            fit = vb.fit(model, vb.RegressionData(data.y[:200], data.X[:200]))
            forecast = vb.forecast(fit, data.X[200:])
            actual = data.y[200:]
            lower, upper = forecast.interval(0.9)
            return (lower < actual) & (actual < upper), forecast.log_density(actual)

        is_covered, score = jax.device_get(vb.replicate(run_replication, jax.random.key(5), 400))
        yield name, *is_covered.mean(axis=0), score.mean()


def run_ablations():
    """Yield `TVPRegression`'s scores without each part of its search."""
    seeds = range(2000, 2012)
    designs = [[simulate_tvp_design(seed, 200, 50, rho) for seed in seeds] for rho in (0, 0.7)]
    for build_design in [*DESIGNS.values(), simulate_collinear_pair]:
        designs.append([build_design(np.random.default_rng(seed)) for seed in seeds])
    baseline = None
    for name, patches in ABLATIONS.items():
        jax.clear_caches()
        with contextlib.ExitStack() as stack:
            for patch in patches:
                stack.enter_context(patch)
            scores = [[compute_scores(vb.TVPRegression(), t)[0] for t in row] for row in designs]
        errors = np.mean(scores, axis=1)
        baseline = errors if baseline is None else baseline
        ratios = errors / baseline
        worst = ["published", "correlated", *DESIGNS, "collinear pair"][ratios.argmax()]
        yield name, float(np.exp(np.log(ratios).mean())), float(ratios.max()), worst


if __name__ == "__main__":
    if sys.argv[1:] == ["ablation"]:
        header = ["without", "MSD ratio: geometric mean", "largest", "on"]
        print_table("The search of TVPRegression", header, run_ablations())
        sys.exit()
    warnings.simplefilter("ignore", vb.ConvergenceWarning)  # counted in the last column
    print_table(
        "The published design",
        ["p", "correlation", "seeds", "model", *SCORES],
        run_published_design(),
    )
    print_table("Other designs", ["design", "model", *SCORES], run_other_designs())
    header = ["model", *(f"covers {ahead} ahead" for ahead in "1234"), "log score"]
    print_table("Forecasts at p = 50, over 400 replications", header, run_forecasts())
