"""The time and memory of every feature: `python -m benchmarks.timing [feature ...]`.

Each call gets a new process. Its cold time is its first, with what vbjax imports late and compiles.
Its cached time is the first in another process, with the cache that the cold call filled.
"""

import json
import statistics
import sys
import tempfile
import warnings

from benchmarks.common import print_table, run_in_subprocess, time_once, use_cache
from benchmarks.jobs import JOBS

HEADER = ["feature", "size", "fit: cold", "cached", "warm", "table: cold", "warm", "peak GB"]
HEADER += ["peer", "times faster: cold", "warm", "error", "peer's"]


def time_job(name, size_factor, interface, cache=None, repeat=True):
    """Print the first call's seconds, the median of later ones, and the error."""
    if cache:
        use_cache(cache)
    job = JOBS[name](size_factor)
    if interface == "peer":
        with warnings.catch_warnings(action="ignore"):
            return print(json.dumps(job.peer[1]()))
    (first, result) = time_once(getattr(job, interface))
    warm_seconds = []
    while repeat and sum(warm_seconds) < 1 and len(warm_seconds) < 25:
        warm_seconds.append(time_once(getattr(job, interface))[0])
    error = job.error(result) if interface == "arrays" else None
    print(json.dumps([first, statistics.median(warm_seconds or [first]), error]))


def time_job_in_subprocess(*arguments):
    _, memory, output = run_in_subprocess(f"from benchmarks.timing import *; time_job{arguments}")
    return *json.loads(output), memory


def time_feature(name, size_factor):
    job = JOBS[name](size_factor)
    with tempfile.TemporaryDirectory() as cache:
        cold, warm, error, memory = time_job_in_subprocess(name, size_factor, "arrays", cache)
        cached = time_job_in_subprocess(name, size_factor, "arrays", cache, False)[0]
    frame = time_job_in_subprocess(name, size_factor, "frame") if job.frame else ("", "", None, 0)
    cells = [name, job.size, cold, cached, warm, *frame[:2], max(memory, frame[3])]
    if not job.peer:
        return *cells, "", "", "", error, ""
    first, warm_seconds, peer_value, _ = time_job_in_subprocess(name, size_factor, "peer")
    return *cells, job.peer[0], first / cold, warm_seconds / warm, error, peer_value


def time_import(repeats=11):
    seconds = [
        [
            run_in_subprocess(f"import {names}; print()")[0]
            for names in ("vbjax", "jax, equinox, optax")
        ]
        for _ in range(repeats)
    ]
    vbjax_seconds, peer_value = map(statistics.median, zip(*seconds, strict=True))
    return vbjax_seconds, peer_value, vbjax_seconds / peer_value


if __name__ == "__main__":
    rows = (
        time_feature(name, size_factor) for name in sys.argv[1:] or JOBS for size_factor in (1, 10)
    )
    print_table("Seconds; the ratios are of vb.fit", HEADER, rows)
    print_table("Importing, in seconds", ["vbjax", "jax, equinox, optax", "ratio"], [time_import()])
