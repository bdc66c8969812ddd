"""First calls beside the release's: `python -m benchmarks.compilation [table ...]`.

Every measurement has a new process, and excludes imports. The release is exported from git.
Times are the shortest of `REPEATS` runs, since other work on the machine only adds to them.
"""

import importlib
import json
import statistics
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import vbjax as vb
from benchmarks.common import ROOT, print_table, run_in_subprocess, time_once, use_cache
from benchmarks.jobs import JOBS, SEED

RELEASE_COMMIT = "bc5b7ef"
REPEATS = 2
COMPILED_MODELS = [
    "TVPRegression",
    "KoopKorobilis",
    "TVPVAR",
    "TrendFilter",
    "DynamicShrinkageRegression",
    "SplineRegression",
    "GaussianMixture",
    "LDA",
]
# Periods, and terms with the intercept.
SPECIFICATIONS = [(250, 3), (250, 5), (212, 4), (180, 8), (164, 6), (140, 7)]
LAZY_IMPORTS = ["scipy.linalg", "scipy.special", "threadpoolctl", "tqdm", "formulaic"]


def time_specifications():
    """Return the seconds for all specifications, and the sum of their coefficients' means."""
    rng = np.random.default_rng(SEED)
    table = pd.DataFrame(rng.normal(size=(250, 7))).add_prefix("x")
    table["y"] = rng.normal(1 + np.linspace(1, 0, 250) * table["x0"] - table["x1"] / 2)

    def fit_specifications():
        total = 0.0
        for period_count, term_count in SPECIFICATIONS:
            formula = "y ~ " + " + ".join(table.columns[: term_count - 1])
            result = vb.estimate(vb.TVPRegression(), table.tail(period_count), formula)
            total += result.tidy("coef")["mean"].mean()
        return total

    return time_once(fit_specifications)


def time_first_call(name):
    """Return the seconds of the first call less the warm ones, the warm ones, and the error."""
    job = JOBS[name](1)
    first_seconds, result = time_once(job.arrays)
    warm_seconds = statistics.median(time_once(job.arrays)[0] for _ in range(3))
    return first_seconds - warm_seconds, warm_seconds, job.error(result)


def time_batched_compilation():
    """Return the seconds of a first `vb.replicate` of one batch less the second's, and its MSD."""

    def run_replication(key):
        simulation = vb.simulate_tvp(key, 200, 20)
        fit = vb.fit(vb.TVPRegression(), simulation.data)
        return ((fit.posterior["coef"].mean - simulation.coef) ** 2).mean()

    def run_study():
        return vb.replicate(run_replication, jax.random.key(0), 16, batch_size=16, progress=False)

    first_seconds, errors = time_once(run_study)
    return first_seconds - time_once(run_study)[0], float(errors.mean())


def fit_many_shapes():
    """Fit 200 shapes, of 40 to 1,000 periods and 2 to 60 terms, and return the seconds."""
    rng = np.random.default_rng(SEED)
    period_counts = np.geomspace(40, 800, 200).astype(int) + np.arange(200)
    term_counts = rng.permutation(np.geomspace(2, 60, 200).astype(int))
    shapes = rng.permutation(np.column_stack([period_counts, term_counts]))

    def fit_shapes():
        for shape in shapes:
            X = rng.normal(size=shape)
            vb.fit(vb.TVPRegression(), vb.RegressionData(rng.normal(X[:, 0]), X))

    return time_once(fit_shapes)[:1]


def print_measurement(function_name, arguments, cache, enable_cache):
    """Run one of the functions above in this new process."""
    for name in LAZY_IMPORTS:
        importlib.import_module(name)
    jax.devices()
    use_cache(cache)
    if enable_cache:
        vb.enable_cache(cache)
    with warnings.catch_warnings(action="ignore"):
        print(json.dumps(globals()[function_name](*arguments)))


def measure_in_subprocesses(
    function, arguments=(), process_count=1, release=None, enable_cache=False
):
    """Return the results and peak GB of consecutive processes that start with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        code = (
            f"import sys; sys.path.insert(0, {str(release or ROOT)!r}); "
            "from benchmarks.compilation import print_measurement; "
            f"print_measurement({function.__name__!r}, {arguments!r}, {cache!r}, {enable_cache})"
        )
        runs = [run_in_subprocess(code) for _ in range(process_count)]
    return [[*json.loads(output), memory] for _, memory, output in runs]


def measure_alternately(*measurements):
    """Run the `measurements` in turn `REPEATS` times, and return each process's fastest results."""
    rounds = [[measurement() for measurement in measurements] for _ in range(REPEATS)]
    return [list(map(min, *runs)) for runs in zip(*rounds, strict=True)]


def compare_specifications(release):
    ((release_seconds, release_total, _),), results = measure_alternately(
        partial(measure_in_subprocesses, time_specifications, release=release),
        partial(measure_in_subprocesses, time_specifications, process_count=2),
    )
    runs = zip(("empty", "filled"), results, strict=True)
    rows = [
        (cache, seconds, release_seconds, release_seconds / seconds, total, release_total)
        for cache, (seconds, total, _) in runs
    ]
    header = ["cache", "seconds", "release's", "times faster", "checksum", "release's"]
    print_table("Six specifications", header, rows)


def compare_first_calls(release):
    def compare_model(name):
        measure_model = partial(measure_in_subprocesses, time_first_call, (name,), process_count=2)
        (old_cold, old_cached), (cold, cached) = measure_alternately(
            partial(measure_model, release=release, enable_cache=True), measure_model
        )
        ratios = old_cold[0] / cold[0], old_cached[0] / cached[0]
        return name, cold[0], ratios[0], cached[0], ratios[1], *cached[1:3], *old_cached[1:3]

    header = ["model", "first less warm", "times faster", "cached", "times faster"]
    header += ["warm", "error", "release: warm", "error"]
    print_table("First calls, in seconds", header, map(compare_model, COMPILED_MODELS))


def compare_batched_compilation(release):
    ((old_seconds, old_error, _),) = measure_in_subprocesses(
        time_batched_compilation, release=release
    )
    ((seconds, error, _),) = measure_in_subprocesses(time_batched_compilation)
    header = ["seconds", "release's", "times faster", "MSD", "release's"]
    row = (seconds, old_seconds, old_seconds / seconds, error, old_error)
    print_table("Compiling vb.replicate with batch_size=16", header, [row])


def report_memory(_):
    print_table(
        "200 shapes in one process",
        ["seconds", "peak GB"],
        measure_in_subprocesses(fit_many_shapes),
    )


TABLES = {
    "specifications": compare_specifications,
    "first-calls": compare_first_calls,
    "batches": compare_batched_compilation,
    "memory": report_memory,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        archive = Path(directory) / "release.tar"
        subprocess.run(
            ["git", "archive", "-o", archive, RELEASE_COMMIT, "vbjax"], cwd=ROOT, check=True
        )
        subprocess.run(["tar", "xf", archive], cwd=directory, check=True)
        for table_name in sys.argv[1:] or TABLES:
            TABLES[table_name](directory)
