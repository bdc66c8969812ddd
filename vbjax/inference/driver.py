"""The iteration loop that runs every inference method.

Under a JAX transformation it is one `lax.while_loop`. Called from Python, the same compiled loop
runs in chunks, which allows a progress bar and Ctrl-C without a host callback.
"""

__lazy_modules__ = ["tqdm"]

import functools
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int, PRNGKeyArray
from tqdm import tqdm

from vbjax.backend.batching import run_active_batches
from vbjax.backend.buckets import resize_tree, truncate_like
from vbjax.backend.control_flow import tree_where, while_loop
from vbjax.backend.conversion import cast_floats, copy_to_host, to_numpy
from vbjax.backend.devices import choose_by_device
from vbjax.backend.indexing import set_at
from vbjax.backend.namespace import get_namespace, is_eager, is_traced, is_under_transformation
from vbjax.backend.parallel import PROGRESS_DELAY_SECONDS
from vbjax.backend.programs import CompiledFunction, run_in_numpy
from vbjax.backend.threads import with_one_blas_thread
from vbjax.inference.implicit_differentiation import attach_implicit_derivative
from vbjax.inference.model import AbstractMethod, AbstractModel, PreviousState
from vbjax.posterior.fit import Fit, Status
from vbjax.posterior.outputs import Posterior
from vbjax.typing import Array, Flag

TARGET_CHUNK_SECONDS = 0.25
MAX_CHUNK_GROWTH = 8
# With fewer array elements than this, one step costs about as much as the overhead of a call.
SMALL_PROBLEM_SIZE = 2**14
SMALL_PROBLEM_FIRST_CHUNK = 8

_CONVERGED = np.int32(Status.CONVERGED)
_RUNNING = np.int32(Status.MAX_STEPS)
_NOT_FINITE = np.int32(Status.NOT_FINITE)
_INVALID_INPUT = np.int32(Status.INVALID_INPUT)
_IMPROPER = np.int32(Status.IMPROPER)

StepCount = Int[Array, ""] | np.int32
LoopConstants = tuple[AbstractMethod, AbstractModel, Any]  # method, model and problem


class Progress(NamedTuple):
    """The carry of the loop. `status` is `MAX_STEPS` while the iteration is running."""

    state: Any
    status: Int[Array, ""]
    steps: Int[Array, ""]
    history: Float[Array, " step"]


def run_method(
    method: AbstractMethod,
    model: AbstractModel,
    data: Any,
    key: PRNGKeyArray | None,
    previous: PreviousState | None,
    is_input_valid: Flag,
) -> Fit:
    """Fit `model` to validated `data`, resuming from `previous` unless that is None.

    `is_input_valid` is the result of the checks on traced values, which cannot raise.
    """
    inputs = (method, model, data, key, previous, is_input_valid)
    if not method.max_steps and not is_traced(inputs):
        # Without a loop, compilation would take many times longer than it saves.
        problem, progress = _initialize(*inputs)
        return jax.device_put(_finalize(method, model, problem, progress))
    if is_under_transformation():
        return with_one_blas_thread(_run_compiled, *inputs)
    if method.has_numpy_stages(model):
        return run_in_numpy(_run_with_numpy_stages, *inputs)
    run = _run_in_numpy if method.runs_in_numpy(model) else _run_compiled
    return with_one_blas_thread(run, *inputs)


def _run_with_numpy_stages(method: AbstractMethod, model: AbstractModel, *inputs: Any) -> Fit:
    """Compile at most the loop, at bucket sizes. `inputs` are the other arguments of `_initialize`.

    The stages before and after it run once, so compiling them would take longer than it saves.
    """
    dtype = np.result_type(method.tol)
    problem, start = cast_floats(_initialize(method, model, *inputs), dtype)
    if method.runs_in_numpy(model):
        end = _run_chunked_loop(_run_steps, method, model, problem, start)
    else:
        loop_model, loop_problem, sizes = method.prepare_loop(model, problem)
        padded = jax.device_put(resize_tree((loop_problem, start), sizes))
        end = _run_chunked_loop(_compiled_run_steps, method, loop_model, *padded)
        end = truncate_like(copy_to_host(end), start)
    fit = _finalize(method, model, problem, end)
    return jax.device_put(cast_floats(fit, dtype))


def _run_in_numpy(
    method: AbstractMethod,
    model: AbstractModel,
    data: Any,
    key: PRNGKeyArray | None,
    previous: PreviousState | None,
    is_input_valid: Flag,
) -> Fit:
    """Run the loop from Python, for methods with too few steps to amortise its compilation."""
    with np.errstate(all="ignore"):  # as under JAX, the steps handle NaN themselves
        problem, progress = _initialize(
            method, model, jax.device_put(data), key, to_numpy(previous), is_input_valid
        )
        progress = _run_chunked_loop(_run_steps, method, model, problem, progress)
        return _finalize(method, model, problem, progress)


def _run_compiled(method: AbstractMethod, model: AbstractModel, *inputs: Any) -> Fit:
    """Run the three compiled stages. `inputs` are the other arguments of `_initialize`."""
    if not is_under_transformation():
        _start_compilations(method, model, *inputs)
    problem, progress = _compiled_initialize(method, model, *inputs)
    if method.max_steps:
        if is_traced((method, model, problem, progress)):
            run_loop = _run_unrolled_loop if method.is_unrolled else _run_traced_loop
            progress = run_loop(method, model, problem, progress)
        else:
            progress = _run_chunked_loop(_compiled_run_steps, method, model, problem, progress)
    return _compiled_finalize(method, model, problem, progress)


def _start_compilations(method: AbstractMethod, model: AbstractModel, *inputs: Any) -> None:
    """Compile each stage that is not cached while the next is traced."""
    problem, progress = _compiled_initialize.start_compilation(method, model, *inputs)
    if method.max_steps:
        _compiled_run_steps.start_compilation(method, model, problem, progress, np.int32(0))
    _compiled_finalize.start_compilation(method, model, problem, progress)


def _initialize(
    method: AbstractMethod,
    model: AbstractModel,
    data: Any,
    key: PRNGKeyArray | None,
    previous: PreviousState | None,
    is_input_valid: Flag,
) -> tuple[Any, Progress]:
    """Return the problem and the initial carry."""
    xp = get_namespace(is_input_valid)
    problem, state = method.init(model, data, key)
    status_if_valid = _RUNNING if method.max_steps else _CONVERGED
    status = xp.where(is_input_valid, status_if_valid, _INVALID_INPUT)
    history = xp.zeros(method.max_steps, xp.result_type(method.tol))
    if previous is not None:
        state = method.resume_state(model, problem, state, previous)
    return problem, Progress(state, status, xp.int32(0), history)


def _is_running(progress: Progress, step_limit: StepCount) -> Flag:
    return (progress.status == _RUNNING) & (progress.steps < step_limit)


def _make_step(
    xp: ModuleType, method: AbstractMethod, model: AbstractModel, problem: Any
) -> Callable[[Progress], Progress]:
    """Return the body of the loop."""
    # Equinox creates a module at each lookup of a method, so the lookups stay outside the loop.
    update_state = method.step
    compute_objective = method.compute_objective

    def take_step(progress: Progress) -> Progress:
        state, change = update_state(model, problem, progress.state)
        objective = compute_objective(model, problem, state)
        history_entry = change if objective is None else objective
        status = xp.where(change < method.tol, _CONVERGED, _RUNNING)
        is_finite = xp.isfinite(change) & xp.isfinite(history_entry)
        status = xp.where(is_finite, status, _NOT_FINITE)
        history = set_at(progress.history, progress.steps, history_entry)
        return Progress(state, status, progress.steps + 1, history)

    return take_step


def _run_steps(
    method: AbstractMethod,
    model: AbstractModel,
    problem: Any,
    progress: Progress,
    step_limit: StepCount,
) -> Progress:
    """Iterate until the status changes or the total number of steps reaches `step_limit`."""
    xp = get_namespace(progress.status)
    take_step = _make_step(xp, method, model, problem)
    return while_loop(xp, lambda progress: _is_running(progress, step_limit), take_step, progress)


@jax.jit
def _run_unrolled_loop(
    method: AbstractMethod, model: AbstractModel, problem: Any, progress: Progress
) -> Progress:
    """Take every step in a loop of static length, which reverse-mode differentiation accepts."""
    take_step = jax.checkpoint(_make_step(jnp, method, model, problem))

    def advance(_: Array, progress: Progress) -> Progress:
        return tree_where(progress.status == _RUNNING, take_step(progress), progress)

    return lax.fori_loop(0, method.max_steps, advance, progress)


# Under `jit` every input is traced, which code that chooses its namespace by one input relies on.
@jax.jit
def _apply_fixed_point_map(constants: LoopConstants, state: Any) -> Any:
    method, model, problem = constants
    return method.fixed_point_map(model, problem, state)


def _run_traced_loop(
    method: AbstractMethod, model: AbstractModel, problem: Any, progress: Progress
) -> Progress:
    """Run the whole loop without gradients, and differentiate its final state implicitly."""
    constants = (method, model, problem)
    max_steps = np.int32(method.max_steps)

    def run_all_steps(constants: LoopConstants, progress: Progress) -> Progress:
        return _compiled_run_steps(*constants, progress, max_steps)

    def run_chunk(constants: LoopConstants, progress: Progress, chunk_size: StepCount) -> Progress:
        step_limit = jnp.minimum(progress.steps + chunk_size, max_steps)
        return _compiled_run_steps(*constants, progress, step_limit)

    def run_active_members(constants: LoopConstants, progress: Progress) -> Progress:
        is_active = functools.partial(_is_running, step_limit=max_steps)
        return run_active_batches(run_chunk, is_active, constants, progress)

    run_loop = choose_by_device(cpu=run_all_steps, accelerator=run_active_members)
    progress = run_loop(*lax.stop_gradient((constants, progress)))
    has_converged = progress.status == _CONVERGED
    state = attach_implicit_derivative(
        _apply_fixed_point_map, constants, progress.state, has_converged
    )
    return progress._replace(state=state)


def _run_chunked_loop(
    run_steps: Callable[..., Progress],
    method: AbstractMethod,
    model: AbstractModel,
    problem: Any,
    progress: Progress,
) -> Progress:
    """Call `run_steps` in chunks of about `TARGET_CHUNK_SECONDS`, with a delayed progress bar."""
    is_small = sum(map(np.size, jax.tree.leaves(problem))) < SMALL_PROBLEM_SIZE
    chunk_size = SMALL_PROBLEM_FIRST_CHUNK if is_small else 1
    step_count = 0
    elapsed_seconds = 0.0
    progress_bar = None
    try:
        while step_count == 0 or (
            int(progress.status) == _RUNNING and step_count < method.max_steps
        ):
            is_first_chunk = step_count == 0
            start_time = time.perf_counter()
            step_limit = np.int32(min(step_count + chunk_size, method.max_steps))
            progress = run_steps(method, model, problem, progress, step_limit)
            step_count = int(progress.steps)  # blocks until the chunk has finished
            chunk_seconds = time.perf_counter() - start_time
            chunk_size = _adapt_chunk_size(chunk_size, chunk_seconds)

            if not is_first_chunk:  # the first chunk includes compilation
                elapsed_seconds += chunk_seconds
            if progress_bar is None and elapsed_seconds > PROGRESS_DELAY_SECONDS:
                progress_bar = tqdm(
                    desc=type(model).__name__,
                    initial=step_count,
                    total=method.max_steps,
                    unit="step",
                    leave=False,
                )
            if progress_bar is not None:
                progress_bar.update(step_count - progress_bar.n)
    finally:
        if progress_bar is not None:
            progress_bar.close()
    return progress


def _adapt_chunk_size(chunk_size: int, chunk_seconds: float) -> int:
    """Return the next chunk's number of steps, given the size and duration of the last."""
    target_size = int(chunk_size * TARGET_CHUNK_SECONDS / max(chunk_seconds, 1e-6))
    return max(1, min(MAX_CHUNK_GROWTH * chunk_size, target_size))


def _finalize(
    method: AbstractMethod, model: AbstractModel, problem: Any, progress: Progress
) -> Fit:
    """Return the `Fit` at the final carry."""
    state, status, steps, history = progress
    posterior = method.finalize(model, problem, state)
    xp = get_namespace(progress, posterior)
    status = _update_status_from_outputs(xp, status, posterior)
    objective = method.compute_objective(model, problem, state)
    if posterior.diagnostics is not None:
        is_improper = posterior.diagnostics.flat & (status != _INVALID_INPUT)
        status = xp.where(is_improper, _IMPROPER, status)
        objective = posterior.diagnostics.elbo  # estimated on draws that the optimiser did not use
    status = xp.where(status == _RUNNING, np.int32(method.status_at_max_steps), status)
    if method.max_steps:
        step_indices = xp.arange(method.max_steps, dtype=steps.dtype)
        history = history[xp.minimum(step_indices, steps - 1)]

    def mask_if_invalid(leaf: Array) -> Array:
        """Replace floats with NaN on invalid input, whose results could look plausible."""
        if leaf.dtype.kind in "biu":
            return leaf
        return xp.where(status == _INVALID_INPUT, xp.nan, leaf)

    if not is_eager(xp):
        posterior, objective = jax.tree.map(mask_if_invalid, (posterior, objective))
    uncertainty, objective_kind = method.get_result_kinds(model)
    return Fit(
        posterior, status, steps, objective, history, state, model, uncertainty, objective_kind
    )


def _update_status_from_outputs(
    xp: ModuleType, status: Int[Array, ""], posterior: Posterior
) -> Int[Array, ""]:
    """Return `status`, revised for unconverged inner iterations and for non-finite outputs."""
    outputs = jax.tree.leaves(posterior.marginals)
    is_finite = xp.stack([xp.isfinite(output).all() for output in outputs])
    if posterior.joint is not None:
        has_unconverged_inner_loop = (status == _CONVERGED) & ~posterior.joint.has_converged()
        status = xp.where(has_unconverged_inner_loop, _RUNNING, status)
    return xp.where(is_finite.all() | (status == _INVALID_INPUT), status, _NOT_FINITE)


_compiled_initialize = CompiledFunction(_initialize)
_compiled_run_steps = CompiledFunction(_run_steps)
_compiled_finalize = CompiledFunction(_finalize)
