"""Loops, branches and maps that JAX traces and NumPy executes eagerly.

Code that uses `xp = get_namespace(...)` and these functions is a pure JAX function under `jit`,
`vmap` and `grad`. On concrete data the same code runs without compilation.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vbjax.backend.batching import any_across_batch
from vbjax.backend.devices import choose_by_device, is_cpu_default
from vbjax.backend.indexing import tree_take
from vbjax.backend.namespace import get_namespace, is_eager, is_traced, is_under_transformation

# Array elements to process at once. A CPU is fastest on what fits in its cache, and a GPU on as
# much as fits in its memory.
CPU_CELLS = 2**18
ACCELERATOR_CELLS = 2**27
# Array elements in a block of `blocked_scan`.
SCAN_BLOCK_CELLS = 2**12
# Columns in a group of `map_leading_columns`.
CPU_GROUP_SIZE = 16
ACCELERATOR_GROUP_SIZE = 32


def _get_batch_size(batch: Any) -> int:
    return len(jax.tree.leaves(batch)[0])


def _get_cell_budget(xp: ModuleType) -> int:
    return CPU_CELLS if is_eager(xp) or is_cpu_default() else ACCELERATOR_CELLS


def _split_first_axis[Tree](batch: Tree, chunk_size: int) -> Tree:
    return jax.tree.map(lambda leaf: leaf.reshape(-1, chunk_size, *leaf.shape[1:]), batch)


def _merge_first_axes[Tree](chunks: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), chunks)


def cond[Output](
    flag: Any, if_true: Callable[[], Output], if_false: Callable[[], Output]
) -> Output:
    """Call `if_true` or `if_false`, through `lax.cond` if `flag` is traced."""
    if is_traced(flag):
        return jax.lax.cond(flag, if_true, if_false)
    return if_true() if flag else if_false()


def tree_where[Tree](flag: Any, if_true: Tree, if_false: Tree) -> Tree:
    """Select each leaf from `if_true` where `flag` holds, and otherwise from `if_false`."""
    if not is_traced(flag) and not np.ndim(flag):
        return if_true if flag else if_false
    return jax.tree.map(functools.partial(jnp.where, flag), if_true, if_false)


def materialize_arrays[Tree](tree: Tree) -> Tree:
    """Return `tree`, computed once. XLA would compile its producers into each consumer."""
    return jax.lax.optimization_barrier(tree) if is_traced(tree) else tree


def while_loop[Carry](
    xp: ModuleType,
    should_continue: Callable[[Carry], Any],
    step: Callable[[Carry], Carry],
    carry: Carry,
) -> Carry:
    """Apply `step` while `should_continue` holds, through `lax.while_loop` unless `xp` is NumPy."""
    if not is_eager(xp):
        return jax.lax.while_loop(should_continue, step, carry)
    while should_continue(carry):
        carry = step(carry)
    return carry


def iterate_until[State](
    xp: ModuleType, step: Callable[[State], tuple[State, Any]], state: State, max_steps: int
) -> tuple[State, Any]:
    """Repeat `state, is_done = step(state)` until `is_done`, at most `max_steps` times.

    Return the last `state` and `is_done`. `step` should report NaN as done; otherwise one failed
    replication keeps its whole batch iterating until `max_steps`.
    """

    def should_continue(carry: tuple[State, Any, int]) -> Any:
        _, is_done, step_count = carry
        return ~is_done & (step_count < max_steps)

    def advance(carry: tuple[State, Any, int]) -> tuple[State, Any, int]:
        state, _, step_count = carry
        state, is_done = step(state)
        return state, is_done, step_count + 1

    state, is_done, _ = while_loop(xp, should_continue, advance, (state, np.False_, 0))
    return state, is_done


def scan[Carry](
    xp: ModuleType,
    step: Callable[[Carry, Any], tuple[Carry, Any]],
    carry: Carry,
    batch: Any,
    *,
    reverse: bool = False,
) -> tuple[Carry, Any]:
    """Scan `step` over the first axis of `batch`, through `lax.scan` unless `xp` is NumPy."""
    if not is_eager(xp):
        return jax.lax.scan(step, carry, batch, reverse=reverse)
    leaves, structure = jax.tree.flatten(batch)
    direction = -1 if reverse else 1
    outputs = []
    for item in zip(*(leaf[::direction] for leaf in leaves), strict=True):
        carry, output = step(carry, jax.tree.unflatten(structure, item))
        outputs.append(output)
    return carry, jax.tree.map(lambda *items: np.array(items), *outputs[::direction])


def blocked_scan[Carry](
    step: Callable[[Carry, Any], tuple[Carry, Any]],
    carry: Carry,
    batch: Any,
    *,
    reverse: bool = False,
) -> tuple[Carry, Any]:
    """Compute `lax.scan` as a scan over blocks, which is faster for very many small steps.

    On a CPU, XLA fuses a loop into one kernel only if its arrays are small. Otherwise a step takes
    about thirty times as long.
    """
    step_count = _get_batch_size(batch)
    cells_per_step = max(leaf[0].size for leaf in jax.tree.leaves(batch))
    block_size = max(SCAN_BLOCK_CELLS // cells_per_step, 1)

    def scan_steps(carry: Carry, inputs: Any) -> tuple[Carry, Any]:
        return jax.lax.scan(step, carry, inputs, reverse=reverse)

    def scan_blocks(carry: Carry, inputs: Any) -> tuple[Carry, Any]:
        blocks = _split_first_axis(inputs, block_size)
        carry, outputs = jax.lax.scan(scan_steps, carry, blocks, reverse=reverse)
        return carry, _merge_first_axes(outputs)

    if step_count < 2 * block_size:
        return scan_steps(carry, batch)

    remainder_start = step_count - step_count % block_size
    segments = [(scan_blocks, slice(remainder_start)), (scan_steps, slice(remainder_start, None))]
    direction = -1 if reverse else 1
    outputs = []
    for scan_segment, rows in segments[::direction]:
        carry, output = scan_segment(carry, tree_take(batch, rows))
        outputs.append(output)
    return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), *outputs[::direction])


def _map_sequentially(xp: ModuleType, function: Callable[[Any], Any], batch: Any) -> Any:
    _, outputs = scan(xp, lambda _, item: (None, function(item)), None, batch)
    return outputs


def map_items(
    xp: ModuleType, function: Callable[[Any], Any], batch: Any, cells_per_item: int
) -> Any:
    """Map `function` over the first axis of `batch`.

    It uses `vmap` if `xp` is JAX and all items fit in the cell budget, and otherwise a loop.
    """
    if not is_eager(xp) and _get_batch_size(batch) * cells_per_item <= _get_cell_budget(xp):
        return jax.vmap(function)(batch)
    return _map_sequentially(xp, function, batch)


def split_into_chunks[Tree](xp: ModuleType, batch: Tree, cells_per_item: int) -> Tree:
    """Reshape the first axis to (chunk, item), with the largest equal chunks in the cell budget."""
    batch_size = _get_batch_size(batch)
    budget = _get_cell_budget(xp)
    feasible_sizes = [
        size
        for size in range(1, batch_size + 1)
        if batch_size % size == 0 and size * cells_per_item <= budget
    ]
    return _split_first_axis(batch, max(feasible_sizes, default=1))


def map_chunks(
    xp: ModuleType, function: Callable[[Any], Any], batch: Any, cells_per_item: int
) -> Any:
    """Apply a batched `function` to one chunk of `batch` at a time, and join the outputs."""
    chunks = split_into_chunks(xp, batch, cells_per_item)
    return _merge_first_axes(_map_sequentially(xp, function, chunks))


def map_by_device(function: Callable[[Any], Any], batch: Any, chunk_size: int | None = None) -> Any:
    """Map `function` over the first axis of `batch`, `chunk_size` items at a time.

    The default is one item on a CPU, and all of them on an accelerator. Outside a transformation
    it is a Python loop.
    """
    if not is_under_transformation():
        return _map_sequentially(np, function, batch)
    if chunk_size is None:
        chunk_size = choose_by_device(cpu=1, accelerator=_get_batch_size(batch))
    # Under vmap, even of one item, both sides of every branch would run.
    return jax.lax.map(function, batch, batch_size=None if chunk_size == 1 else chunk_size)


def get_column_group_size() -> int:
    """Return the largest number of columns that `map_leading_columns` processes at once."""
    return choose_by_device(cpu=CPU_GROUP_SIZE, accelerator=ACCELERATOR_GROUP_SIZE)


def map_leading_columns(
    function: Callable[[Any], Any], columns: Any, order: Any, count: Any, default: Any
) -> Any:
    """Apply `function` to the first `count` columns in `order`; the others get `default`.

    Columns are the last axis of every leaf. `count` may be traced: `function` receives one group
    of columns at a time, and the groups past `count` are skipped.
    """
    column_count = len(order)
    max_group_size = get_column_group_size()
    xp = get_namespace(columns, order)
    # In NumPy, `function` may be compiled, and a fixed group size lets problems share its program.
    group_size = max_group_size if is_eager(xp) else min(column_count, max_group_size)
    groups = xp.pad(order, (0, -column_count % group_size), mode="edge").reshape(-1, group_size)

    def apply_to_group(inputs: tuple[jax.Array, jax.Array]) -> Any:
        first_rank, indices = inputs

        def take_columns(tree: Any) -> Any:
            return jax.tree.map(lambda leaf: leaf[..., indices], tree)

        def apply_function() -> Any:
            return function(take_columns(columns))

        if is_eager(xp):
            return apply_function() if first_rank < count else take_columns(default)
        if column_count == group_size:
            return jax.checkpoint(apply_function)()
        return jax.lax.cond(
            any_across_batch(first_rank < count),
            jax.checkpoint(apply_function),
            lambda: take_columns(default),
        )

    first_ranks = xp.arange(0, column_count, group_size)
    outputs = _map_sequentially(xp, apply_to_group, (first_ranks, groups))
    ranks = xp.argsort(order)

    def restore_order(grouped: jax.Array, default_leaf: jax.Array) -> jax.Array:
        by_rank = xp.moveaxis(grouped, 0, -2).reshape(*default_leaf.shape[:-1], -1)
        is_leading = xp.broadcast_to(ranks < count, default_leaf.shape)
        return xp.where(is_leading, by_rank[..., ranks], default_leaf)

    return jax.tree.map(restore_order, outputs, default)
