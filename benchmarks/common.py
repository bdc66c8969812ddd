"""What the benchmarks share."""

import os
import runpy
import statistics
import subprocess
import sys
import time
from pathlib import Path

import jax

ROOT = Path(__file__).parents[1]
REFERENCE = Path(os.environ.get("VBJAX_REFERENCE_DIR", ROOT.parent / "shared"))
# An interpreter with CausalPy, gensim and mlsynth, which cannot share this environment.
PEER_PYTHON = os.environ.get("PEER_PYTHON")

# A cold time includes compilation. `use_cache` is for the benchmarks of the cache itself.
if "pytest" not in sys.modules:  # the tests import the benchmarks' designs, and keep their cache
    os.environ["VBJAX_DISABLE_CACHE"] = "1"
jax.config.update("jax_enable_x64", True)


def use_cache(directory):
    """Turn vbjax's cache back on, in `directory`."""
    os.environ.update(VBJAX_CACHE_DIR=directory, VBJAX_DISABLE_CACHE="0")


def simulate_tvp_design(*arguments):
    """The simulation design after Koop and Korobilis: seed, periods, predictors, correlation."""
    return runpy.run_path(str(REFERENCE / "reference/tvp_design.py"))["simulate"](*arguments)


def time_once(function):
    """Return the seconds that one call takes, and its result."""
    start_time = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start_time, result


def time_repeatedly(function, repeats=7):
    """Return the seconds of the first call, the median of later calls, and the result."""
    cold_seconds, result = time_once(function)
    return cold_seconds, statistics.median(time_once(function)[0] for _ in range(repeats)), result


def run_in_subprocess(code, python=sys.executable):
    """Run `code`; return its wall seconds, its peak memory in GB and its last line of output."""
    # The kernel's own high-water mark: getrusage would report the parent's.
    print_peak_memory = "\nprint(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    command = [python, "-c", code + print_peak_memory]
    seconds, process = time_once(
        lambda: subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    )
    if process.returncode:
        raise RuntimeError(process.stderr)
    *_, printed, kilobytes = process.stdout.splitlines()
    return seconds, int(kilobytes) / 1e6, printed


def print_table(title, header, rows):
    """Print a Markdown table, a row at a time."""
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
