"""`jax.jit` for vbjax's own functions, with a bounded memory cache and the on-disk cache."""

__lazy_modules__ = ["tqdm"]

import collections
import contextlib
import copyreg
import functools
import inspect
import io
import pickle
import secrets
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.extend.backend import register_backend_cache
from tqdm import tqdm

from vbjax.backend import cache
from vbjax.backend.conversion import copy_to_host
from vbjax.backend.devices import get_default_device
from vbjax.backend.namespace import is_under_transformation
from vbjax.backend.parallel import PROGRESS_DELAY_SECONDS
from vbjax.backend.threads import with_one_blas_thread

# A loaded program holds up to 1,000 memory maps, and Linux aborts a process at about 65,000.
MAX_LOADED_PROGRAMS = 32
PROGRESS_INTERVAL_SECONDS = 1.0
# Reading all of JAX's options takes longer than a small program runs, so the memory cache is keyed
# by these. The key on disk also has every other one, except those about caching and logging.
PROGRAM_OPTIONS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_numpy_dtype_promotion",
    "jax_numpy_rank_promotion",
    "jax_debug_nans",
)
IRRELEVANT_OPTION_WORDS = ("cache", "log", "default_device")


class _Signature(NamedTuple):
    """Everything about a call that determines its program."""

    function_name: str
    static_arguments: tuple[tuple[str, Hashable], ...]
    structure: Any
    leaf_types: tuple[tuple[tuple[int, ...], str, bool], ...]
    device: tuple[str, str, int]
    options: tuple[Hashable, ...]


class _Program(NamedTuple):
    """The types of a program's outputs, and its executable from flat inputs to flat outputs."""

    output_types: list[jax.ShapeDtypeStruct]
    output_structure: Any
    executable: Future[Any]
    start_time: float


@final
class _LoadedPrograms:
    """The most recently used programs. `jax.clear_caches` clears it."""

    def __init__(self) -> None:
        self._programs: collections.OrderedDict[_Signature, _Program] = collections.OrderedDict()
        self._lock = threading.RLock()

    def get_or_create(self, signature: _Signature, create: Callable[[], _Program]) -> _Program:
        """Return the program of `signature`. Concurrent callers share one call of `create`."""
        with self._lock:
            program = self._programs.pop(signature, None)
            if program is None or (program.executable.done() and program.executable.exception()):
                program = create()
            self._programs[signature] = program
            if len(self._programs) > MAX_LOADED_PROGRAMS:
                self._programs.popitem(last=False)
            return program

    def cache_clear(self) -> None:
        """Release every program."""
        with self._lock:
            self._programs.clear()


_loaded_programs = _LoadedPrograms()
register_backend_cache(_loaded_programs, "vbjax programs")


def _describe_leaf(leaf: Any) -> tuple[tuple[int, ...], str, bool]:
    if not hasattr(leaf, "dtype"):
        leaf = jax.typeof(leaf)
    dtype_name = getattr(leaf.dtype, "str", None) or leaf.dtype.name
    return leaf.shape, dtype_name, getattr(leaf, "weak_type", False)


def _is_on_other_device(leaf: Any, device: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.committed and leaf.devices() != {device}


@final
class CompiledFunction[Output]:
    """A function that compiles like `jax.jit`, and is exactly that under a transformation.

    Called from Python, it keeps its executables on disk unless the arguments contain a user's
    function or class.
    """

    def __init__(
        self, function: Callable[..., Output], static_argnames: tuple[str, ...] = ()
    ) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._name = f"{function.__module__}.{function.__qualname__}"
        self._parameter_names = tuple(inspect.signature(function).parameters)
        self._static_names = static_argnames
        self._jitted = jax.jit(function, static_argnames=static_argnames)

    def __call__(self, *args: Any, **kwargs: Any) -> Output:
        program, leaves = self._find_program(*args, **kwargs)
        if program is None:
            output: Output = self._jitted(*args, **kwargs)
        else:
            executable = _wait_for_executable(program)
            output = jax.tree.unflatten(program.output_structure, executable(*leaves))
        return output

    def start_compilation(self, *args: Any, **kwargs: Any) -> Output:
        """Compile in another thread, and return the output's shapes and dtypes at once.

        A `jax.ShapeDtypeStruct` can stand for any array of the arguments.
        """
        program, _ = self._find_program(*args, **kwargs)
        output: Output = (
            self._jitted.eval_shape(*args, **kwargs)
            if program is None
            else jax.tree.unflatten(program.output_structure, program.output_types)
        )
        return output

    def _find_program(self, *args: Any, **kwargs: Any) -> tuple[_Program | None, list[Any]]:
        """Return the call's program, or None if `jax.jit` must run it, and its flat inputs."""
        if is_under_transformation() or jax.config.jax_disable_jit:
            return None, []
        arguments = dict(zip(self._parameter_names, args, strict=False), **kwargs)
        static = {name: arguments.pop(name) for name in self._static_names if name in arguments}
        leaves, structure = jax.tree.flatten(arguments)
        device = get_default_device()
        if any(_is_on_other_device(leaf, device) for leaf in leaves):
            return None, []
        signature = _Signature(
            function_name=self._name,
            static_arguments=tuple(static.items()),
            structure=structure,
            leaf_types=tuple(map(_describe_leaf, leaves)),
            device=(device.client.platform_version, device.device_kind, device.id),
            options=tuple(getattr(jax.config, name) for name in PROGRAM_OPTIONS),
        )

        def create_program() -> _Program:
            path = cache.find_entry_path(_make_picklable(signature))
            stored = None if path is None else _load_program(path, device)
            function = functools.partial(self._function, **static)
            return stored or _compile_program(function, structure, leaves, path)

        return _loaded_programs.get_or_create(signature, create_program), leaves


def compile_with_cache[Output](
    *static_argnames: str,
) -> Callable[[Callable[..., Output]], CompiledFunction[Output]]:
    """Return a decorator that makes a `CompiledFunction` with these static parameters."""
    return functools.partial(CompiledFunction, static_argnames=static_argnames)


def compile_if_traced[Output](
    *static_argnames: str,
) -> Callable[[Callable[..., Output]], Callable[..., Output]]:
    """Return a decorator like `jax.jit`, whose function runs in NumPy outside a transformation."""

    def decorate(function: Callable[..., Output]) -> Callable[..., Output]:
        jitted: Callable[..., Output] = jax.jit(function, static_argnames=static_argnames)

        @functools.wraps(function)
        def dispatch(*args: Any, **kwargs: Any) -> Output:
            if is_under_transformation():
                return jitted(*args, **kwargs)
            output: Output = jax.device_put(
                run_in_numpy(functools.partial(function, **kwargs), *args)
            )
            return output

        return dispatch

    return decorate


def run_in_numpy[Output](function: Callable[..., Output], *arguments: Any) -> Output:
    """Call `function` with NumPy arrays for JAX's, and with JAX's silent handling of NaN."""
    with np.errstate(all="ignore"):
        return with_one_blas_thread(function, *copy_to_host(arguments))


def _make_picklable(signature: _Signature) -> _Signature:
    """Replace the parts of `signature` that are JAX's objects with descriptions."""

    def describe_node(structure: Any) -> tuple[Any, list[Any]]:
        return structure.node_data(), list(map(describe_node, structure.children()))

    options = tuple(
        f"{name}={value!r}"
        for name, value in sorted(jax.config.values.items())
        if not any(word in name for word in IRRELEVANT_OPTION_WORDS)
    )
    return signature._replace(structure=describe_node(signature.structure), options=options)


def _compile_program(
    function: functools.partial[Any], structure: Any, leaves: list[Any], path: Path | None
) -> _Program:
    """Trace `function` of keyword arguments, then compile and store it in another thread."""
    start_time = time.perf_counter()
    output_structures = []

    # JAX's caches are weak in this new function, so they do not keep the executable.
    def run_program(*leaves: Any) -> list[Any]:
        outputs, output_structure = jax.tree.flatten(function(**structure.unflatten(leaves)))
        output_structures.append(output_structure)
        return outputs

    run_program.__name__ = function.func.__name__
    if path is not None:
        # An executable from JAX's own persistent cache would be serialised without its machine
        # code. A unique name makes that cache miss.
        run_program.__name__ += "_" + secrets.token_hex(8)
    lowered = jax.jit(run_program).lower(*leaves)
    program = _Program(_get_output_types(lowered), output_structures[0], Future(), start_time)

    def compile_and_store() -> None:
        try:
            executable = lowered.compile()
            if path is not None:
                _store_program(path, executable, program.output_structure)
            program.executable.set_result(executable)
        except Exception as error:
            program.executable.set_exception(error)

    threading.Thread(target=compile_and_store, name="vbjax compilation").start()
    return program


def _get_output_types(stage: Any) -> list[jax.ShapeDtypeStruct]:
    return [
        jax.ShapeDtypeStruct(output.shape, output.dtype, weak_type=output.weak_type)
        for output in stage.out_info
    ]


def _get_module_sentinel() -> Any:
    """Return the object in the structure of every Equinox module that is compared by identity."""
    structure: Any = jax.tree.structure(eqx.Module())
    return structure.node_data()[1][0]


def _store_program(path: Path, executable: Any, output_structure: Any) -> None:
    with contextlib.suppress(Exception):  # not every backend or executable can be serialised
        serialized = serialize_executable.serialize(executable)
        payload = io.BytesIO()
        pickler = pickle.Pickler(payload)
        # A copy of the sentinel would make the loaded structure impossible to unflatten.
        reducers = {type(_get_module_sentinel()): lambda _: (_get_module_sentinel, ())}
        pickler.dispatch_table = copyreg.dispatch_table | reducers
        pickler.dump((serialized, output_structure))
        cache.write_entry(path, payload.getvalue())


@functools.cache
def _register_lapack_routines() -> None:
    """Lower a factorisation, without which a loaded program's LAPACK calls crash the process."""
    jax.jit(jax.lax.linalg.cholesky).lower(np.eye(2, dtype=np.float32))


def _load_program(path: Path, device: Any) -> _Program | None:
    """Return the program stored at `path`, or None if there is none that this process can load."""
    payload = cache.read_entry(path)
    if payload is None:
        return None
    if b"lapack" in payload or b"solver" in payload:
        _register_lapack_routines()
    with contextlib.suppress(Exception):
        (code, in_tree, out_tree), output_structure = pickle.loads(payload)
        executable = serialize_executable.deserialize_and_load(
            code, in_tree, out_tree, device.client, [device]
        )
        program = _Program(_get_output_types(executable), output_structure, Future(), 0.0)
        program.executable.set_result(executable)
        return program
    return None


def _wait_for_executable(program: _Program) -> Any:
    """Return the executable of `program`, with a progress bar while a long compilation runs."""
    future = program.executable
    if not future.done():
        wait([future], program.start_time + PROGRESS_DELAY_SECONDS - time.perf_counter())
    if not future.done():
        bar_format = "Compiling, for this first call only [{elapsed}]"
        with tqdm(bar_format=bar_format, leave=False) as progress_bar:
            while not wait([future], PROGRESS_INTERVAL_SECONDS).done:
                progress_bar.refresh()
    return future.result()
