"""Study designs and their intervals: `python -m benchmarks.study_designs`.

Name some of the tables to print only those. The peers run if `PEER_PYTHON` names an interpreter
that has bsts-causalimpact and diff-diff.
"""

import functools
import itertools
import multiprocessing
import pickle
import subprocess
import sys
import time
import warnings

import numpy as np
import pandas as pd

import vbjax as vb
from benchmarks.common import PEER_PYTHON, REFERENCE, print_table, time_once, time_repeatedly
from benchmarks.default_counterfactual import (
    SCORE_HEADER,
    protocol,
    read_stored_scores,
    score_panels,
    summarize_scores,
)
from tests.causal import simulations
from tests.causal.simulations import covers_zero, fit_table

SEASON_LENGTHS = {"Q": 4, "M": 12, "D": 7}
PEER_SCRIPT = """
import pickle, sys, time, warnings
warnings.simplefilter("ignore")
{definition}
results = []
for task in pickle.load(sys.stdin.buffer):
    start_time = time.perf_counter()
    value = run_task(*task)
    results.append((time.perf_counter() - start_time, float(value)))
sys.stdout.buffer.write(pickle.dumps(results))
"""
CAUSAL_IMPACT = """
import numpy as np
from causal_impact import CausalImpact
def run_task(rows, start, seasons):
    periods = [0, start - 1], [start, len(rows) - 1]
    CausalImpact(np.array(rows), *periods, model_args={"nseasons": seasons}, alpha=0.1)
    return 0
"""
# Callaway and Sant'Anna's Wald test, of the leads that diff-diff aggregates by event time.
PRE_TREND_TEST = """
import diff_diff, numpy as np, pandas as pd, scipy.stats
def run_task(columns):
    table = pd.DataFrame(columns)
    table["first"] = (table["t"] + 1).where(table["d"]).groupby(table["i"]).transform("min")
    table = table.assign(t=table["t"] + 1, first=table["first"].fillna(0).astype(int))
    fit = diff_diff.CallawaySantAnna().fit(table, "y", "i", "t", "first", aggregate="event_study")
    is_lead = np.array(fit.event_study_vcov_index) < 0
    leads = np.array([fit.event_study_effects[e]["effect"] for e in fit.event_study_vcov_index])
    covariance = fit.event_study_vcov[np.ix_(is_lead, is_lead)]
    statistic = leads[is_lead] @ np.linalg.solve(covariance, leads[is_lead])
    return scipy.stats.chi2.sf(statistic, is_lead.sum())
"""
TROP_SEARCH = """
import diff_diff, pandas as pd
def run_task(columns):
    table = pd.DataFrame(columns)
    return diff_diff.TROP(n_bootstrap=2, seed=0).fit(table, "y", "treated", "unit", "time").att
"""


def run_peer(definition, tasks):
    """Return the seconds and the value of each `run_task(*task)`, or NaN without a peer."""
    if not PEER_PYTHON:
        return np.full((2, len(tasks)), np.nan)
    command = [PEER_PYTHON, "-c", PEER_SCRIPT.format(definition=definition)]
    process = subprocess.run(command, input=pickle.dumps(tasks), stdout=subprocess.PIPE, check=True)
    return np.transpose(pickle.loads(process.stdout))


def map_processes(function, *arguments):
    """Return `function(*arguments[:-1], item)` for each item of the last argument, as an array."""
    with multiprocessing.get_context("spawn").Pool() as pool:
        return np.array(pool.map(functools.partial(function, *arguments[:-1]), arguments[-1], 1))


def score_series(panel, series):
    """Return the seconds of one fit, and its entry of a `protocol.Score`."""
    dates = pd.period_range("1950-01-02", periods=len(series), freq=panel.frequency).to_timestamp()
    table = pd.DataFrame(series, dates)
    start_time = time.perf_counter()
    study = vb.counterfactual(table, 0, start=dates[-panel.post_count])
    seconds = time.perf_counter() - start_time
    return seconds, np.mean(study.effects["effect"][-panel.post_count :] ** 2), *study.att_interval


def evaluate_series():
    stored = pd.read_csv(REFERENCE / "reference/placebo_scores.csv").set_index("protocol")
    panels = [p for p in protocol.load_panels() if len(p.outcomes) >= protocol.MIN_SERIES_PERIODS]
    for control_count in (3, 0):
        baselines = stored.loc[f"series_{control_count}"].set_index("panel")
        comparisons, times = [], []
        for panel in panels:
            tasks = list(protocol.iterate_series_tasks(panel, control_count))
            seconds, *score = np.transpose([score_series(panel, series) for series in tasks])
            baseline = baselines.loc[panel.name, ["mse", "lower", "upper"]].to_numpy(float).T
            comparisons.append(
                protocol.compare_scores(protocol.Score(*score), protocol.Score(*baseline))
            )
            options = len(panel.outcomes) - panel.post_count, SEASON_LENGTHS[panel.frequency]
            peer_seconds, _ = run_peer(CAUSAL_IMPACT, [(task.tolist(), *options) for task in tasks])
            times.append([np.median(seconds), np.median(peer_seconds)])
        summary = protocol.summarize_comparisons(comparisons)
        scores = (summary[name] for name in ("unit_rmse", "interval_score", "coverage"))
        seconds, peer_seconds = np.mean(times, axis=0)
        yield control_count, *scores, seconds, peer_seconds, peer_seconds / seconds


def evaluate_methods(methods):
    panels = list(protocol.load_panels())
    baselines = read_stored_scores(panels, "synthetic_did")
    for method in methods:
        name = method.name + ", published" * (getattr(method, "intervals", "") == "published")
        yield name, *summarize_scores(score_panels(panels, method), baselines)


def score_every_fourth_unit(methods, panel):
    """Return each method's comparison with the stored scores of synthetic DiD on those units."""
    sample = slice(1, None, 4)
    units = protocol.select_evaluation_units(panel)[sample]
    (stored,) = read_stored_scores([panel], "synthetic_did")
    baseline = protocol.Score(*(values[sample] for values in stored))

    def score_unit(method, unit):
        table = protocol.make_long_table(panel, unit)
        study = vb.counterfactual(table, "y", "unit", "time", treatment="treated", method=method)
        return np.mean(study.effects["effect"][-panel.post_count :] ** 2), *study.att_interval

    scores = (np.transpose([score_unit(method, unit) for unit in units]) for method in methods)
    return [(protocol.Score(*score), baseline) for score in scores]


def compare_trop():
    methods = vb.TVPControl(), vb.TROP()
    with multiprocessing.get_context("spawn").Pool() as pool:
        score = functools.partial(score_every_fourth_unit, methods)
        results = pool.map(score, list(protocol.load_panels()), 1)
    for method, pairs in zip(methods, zip(*results, strict=True), strict=True):
        yield method.name, *summarize_scores(*zip(*pairs, strict=True))


def compute_sampled_coverage(method, unit_count, panel):
    units = protocol.select_evaluation_units(panel)
    sampled = np.random.default_rng(len(panel.name)).permutation(units)[:unit_count]
    tables = (protocol.make_long_table(panel, unit) for unit in sampled)
    columns = {"unit": "i", "time": "t", "treated": "d"}
    with warnings.catch_warnings(action="ignore", category=vb.ConvergenceWarning):
        return np.mean([covers_zero(fit_table(t.rename(columns=columns), method)) for t in tables])


def evaluate_slow_methods(methods, unit_count):
    panels = list(protocol.load_panels())
    for method in methods:
        coverage = map_processes(compute_sampled_coverage, method, unit_count, panels).mean()
        yield type(method).__name__, unit_count * len(panels), coverage


def check_cluster_coverage(design, seed):
    table = simulations.simulate_clusters(seed, *design)
    cases = itertools.product((None, vb.DiD()), ("state", None))
    return [covers_zero(fit_table(table, method, cluster=cluster)) for method, cluster in cases]


def evaluate_clusters():
    for design in [(8, 1), (8, 4), (20, 10), (50, 5), (50, 25)]:
        yield *design, *map_processes(check_cluster_coverage, design, range(1000, 1200)).mean(0)


def compute_pre_trend_p_values(table):
    return [fit_table(table, method).test_pre_trends().p_value for method in (None, vb.DiD())]


def evaluate_pre_trend_tests(count=200):
    for starts, unit_count, period_count, persistence, trend in [
        ([4] * 40 + [6] * 40, 200, 8, 0.0, 0.1),
        ([6] * 10 + [9] * 10, 60, 12, 0.5, 0.15),
        ([15] * 40, 120, 18, 1.0, 0.1),
    ]:
        design = starts, unit_count, period_count, persistence
        p_values = []
        for slope in (0, trend):
            seeds = range(1000, 1000 + count)
            tables = [simulations.simulate_adopters(seed, *design, slope) for seed in seeds]
            _, peer = run_peer(PRE_TREND_TEST, [(table.to_dict("list"),) for table in tables])
            estimated = map_processes(compute_pre_trend_p_values, tables)
            p_values.append(np.column_stack([estimated, peer]))
        # The adjusted power is at the critical value whose size in these samples is 10%.
        adjusted = np.mean(p_values[1] < np.quantile(p_values[0], 0.1, axis=0), axis=0)
        rates = np.column_stack([*np.mean(np.less(p_values, 0.1), axis=1), adjusted])
        label = f"{len(starts)} of {unit_count}, {period_count} periods, AR {persistence}"
        yield label, *(", ".join(map("{:.2f}".format, row)) for row in rates)


def time_trop():
    panel = next(panel for panel in protocol.load_panels() if panel.name == "castle_homicide")
    table = protocol.make_long_table(panel, 0).astype({"treated": int})
    table["time"] = table["time"].dt.year
    cold, warm, _ = time_repeatedly(
        lambda: vb.counterfactual(table, "y", "unit", "time", treatment="treated", method=vb.TROP())
    )
    (peer_seconds,), _ = run_peer(TROP_SEARCH, [(table.to_dict("list"),)])
    yield cold, warm, peer_seconds, peer_seconds / cold


def time_real_studies():
    def read_table(name):
        return pd.read_csv(REFERENCE / f"data/panels/{name}.csv")

    geolift = read_table("geolift"), "Y", "location", "date"
    mpdta = read_table("mpdta"), "lemp", "countyreal", "year"
    democracy = read_table("democracy"), "y", "wbcode2", "year"
    calls = {
        "mpdta": lambda: vb.counterfactual(*mpdta, first_treated="first.treat").summary(),
        "democracy": lambda: vb.counterfactual(*democracy, treatment="dem").summary(),
        "geolift, 780 pairs": lambda: vb.select_test_units(
            *geolift, unit_count=2, duration=15, start="2021-04-01"
        ).summary(),
    }
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return [(name, time_once(call)[0]) for name, call in calls.items()]


def run_planned_experiment(seed):
    """Return whether the best pair's test rejects with no effect, and with the detectable one."""
    table = simulations.simulate_markets(seed, 105, 20)
    columns = {"outcome": "y", "unit": "i", "time": "t", "start": 90}
    selection = vb.select_test_units(table, **columns, unit_count=2, duration=15, shortlist=5)
    study = vb.counterfactual(table, **columns, treated=selection.best)
    effects = np.array([0, selection.table["detectable_effect"][0]])
    return (study.att_interval[0] + effects > 0) | (study.att_interval[1] + effects < 0)


FAST_METHODS = [
    vb.TVPControl(),
    vb.SyntheticDiD(),
    vb.SyntheticControl(),
    vb.AugmentedSyntheticControl(),
    vb.DiD(),
    vb.RegressionWeights(),
    vb.ArCo(),
    vb.InteractiveFixedEffects(),
    vb.SyntheticDiD("published"),
    vb.ArCo(intervals="published"),
]
SLOW_METHODS = [vb.MatrixCompletion(), vb.BayesianSyntheticControl(), vb.FactorImputation()]
WRAPPED_METHODS = [vb.TVPRegression(), vb.KoopKorobilis(), vb.TVPVAR()]
SAMPLE_HEADER = ["method", "units", "coverage"]
TABLES = {
    "series": (
        ["controls", "unit RMSE", "interval score", "coverage", "s", "peer's", "times faster"],
        evaluate_series,
    ),
    "methods": (SCORE_HEADER, lambda: evaluate_methods(FAST_METHODS)),
    "trop": (SCORE_HEADER, compare_trop),
    "slow": (SAMPLE_HEADER, lambda: evaluate_slow_methods(SLOW_METHODS, 6)),
    "wrapped": (SAMPLE_HEADER, lambda: evaluate_slow_methods(WRAPPED_METHODS, 3)),
    "bart": (SAMPLE_HEADER, lambda: evaluate_slow_methods([vb.BART()], 1)),
    "clusters": (
        ["clusters", "treated", "TVPControl", "without cluster=", "DiD", "without cluster="],
        evaluate_clusters,
    ),
    "pre-trends": (
        ["size, power, adjusted", "TVPControl", "DiD", "diff-diff"],
        evaluate_pre_trend_tests,
    ),
    "trop-speed": (["first s", "warm s", "diff-diff's", "times faster"], time_trop),
    "real": (["study", "seconds"], time_real_studies),
    "power": (
        ["size at 10%", "power at 80%"],
        lambda: [map_processes(run_planned_experiment, range(1000, 1200)).mean(axis=0)],
    ),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or TABLES:
        print_table(name, TABLES[name][0], TABLES[name][1]())
