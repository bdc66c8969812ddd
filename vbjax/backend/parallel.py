"""Distribution of independent calls over JAX's processes, their devices and CPU cores."""

__lazy_modules__ = ["jax.experimental", "tqdm"]

import functools
import itertools
import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from tqdm import tqdm

from vbjax.backend.devices import get_local_devices, is_cpu_default
from vbjax.backend.threads import count_cores, with_one_blas_thread

PROGRESS_DELAY_SECONDS = 2.0

# Has the attribute `device` in the worker threads of `parallel_map`.
_worker_state = threading.local()


class PartialResultsInterrupt(KeyboardInterrupt):
    """A keyboard interrupt, with the `results` of the calls before the first unfinished one."""

    def __init__(self, results: Any) -> None:
        super().__init__()
        self.results = results


def count_workers() -> int:
    """Return the number of worker threads: one for each device or, on a CPU, for each core."""
    return max(count_cores() if is_cpu_default() else 1, len(get_local_devices()))


def get_worker_device() -> Any:
    """Return the device that `parallel_map` assigned to the current worker thread."""
    return _worker_state.device


@functools.cache
def _retain_freed_memory() -> None:
    """Make glibc keep up to 64 MB of freed memory, in place of faulting it in for each array.

    Its thresholds rise to the largest block of under 32 MB that has been freed. Other allocators
    are unaffected.
    """
    np.empty(33_000_000, np.uint8)


def parallel_map(
    function: Callable[[np.ndarray], Any],
    count: int,
    chunk_size: int = 1,
    *,
    distributed: bool = False,
    threads: bool = True,
    progress: str | None = None,
) -> Any:
    """Concatenate `function(indices)` over `range(count)`, `chunk_size` indices at a time.

    If `threads`, the calls run in several worker threads, each with its assigned default device.
    If `distributed`, every JAX process must make this call, and computes an equal share.
    `progress` labels the progress bar of a slow job. A nested call runs in the calling thread.
    """
    process_count = jax.process_count() if distributed else 1
    is_multiprocess = process_count > 1
    is_nested = hasattr(_worker_state, "device")
    if is_nested or not (threads or progress or is_multiprocess):
        return function(np.arange(count))

    _retain_freed_memory()
    # All processes compute the same number of results, so the last index may repeat.
    local_count = math.ceil(count / process_count)
    first_index = jax.process_index() * local_count if is_multiprocess else 0
    local_indices = np.minimum(first_index + np.arange(local_count), count - 1)
    chunks = np.split(local_indices, range(chunk_size, local_count, chunk_size))
    chunk_results = []

    devices = get_local_devices()
    device_cycle = itertools.cycle(devices)
    # These settings are thread-local, so each worker applies the caller's values.
    is_x64_enabled = jax.enable_x64.value
    caller_device = jax.default_device.value

    def initialize_worker() -> None:
        _worker_state.device = next(device_cycle)

    def run_chunk(indices: np.ndarray) -> Any:
        # The default device is part of JAX's cache key, so setting the only one would recompile.
        device = _worker_state.device if len(devices) > 1 else caller_device
        with jax.enable_x64(is_x64_enabled), jax.default_device(device):
            return function(indices)

    def run_all_chunks() -> None:
        pool = ThreadPoolExecutor(count_workers() if threads else 1, initializer=initialize_worker)
        try:
            with tqdm(
                desc=progress,
                total=local_count,
                disable=not progress,
                leave=False,
                delay=PROGRESS_DELAY_SECONDS,
            ) as progress_bar:
                for result, chunk in zip(pool.map(run_chunk, chunks), chunks, strict=True):
                    chunk_results.append(result)
                    progress_bar.update(len(chunk))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def concatenate_leaf(*parts: np.ndarray) -> np.ndarray:
        values = np.concatenate(parts)
        return (_gather_across_processes(values) if is_multiprocess else values)[:count]

    try:
        with_one_blas_thread(run_all_chunks)
    except KeyboardInterrupt:
        if not chunk_results or is_multiprocess:
            raise
        raise PartialResultsInterrupt(jax.tree.map(concatenate_leaf, *chunk_results)) from None
    return jax.tree.map(concatenate_leaf, *chunk_results)


def _gather_across_processes(values: np.ndarray) -> np.ndarray:
    """Concatenate the `values` of all JAX processes along the first axis."""
    # Send bytes, since JAX would round float64 values if x64 is off.
    gathered = multihost_utils.process_allgather(values.ravel().view(np.uint8), tiled=True)
    row_count = len(values) * jax.process_count()
    return gathered.view(values.dtype).reshape(row_count, *values.shape[1:])
