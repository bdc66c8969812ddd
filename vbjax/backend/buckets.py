"""Shape buckets: padding of named dimensions to a few sizes, so that problems share a program.

The dimension names of an array are those of its field's annotation, such as
`Float[Array, "time term"]`. They name its last axes, and an axis before them is `BATCH_DIM`.
Padding is zero or False, and comes last. Code that runs on padded trees must ignore it, by masks
that are themselves padded with False.
"""

import copy
import dataclasses
import functools
import math
import typing
from collections.abc import Callable, Mapping
from typing import Any

import jax

from vbjax.backend.conversion import copy_to_host
from vbjax.backend.indexing import set_at
from vbjax.backend.namespace import get_namespace, is_under_transformation

BATCH_DIM = "batch"
MIN_PERIOD_BUCKET = 256
MIN_TERM_BUCKET = 16
MAX_COARSE_COLUMNS = 8
# A regression of at most this many padded cells takes well under a second, so sharing a program
# saves more than padding to powers of two costs.
MAX_COARSE_CELLS = 2**15
# A regression of more cells takes much longer to fit than to compile.
MAX_PADDED_CELLS = 2**22
# Four sizes per doubling pad each dimension by at most a quarter, and a cubic cost by under 2.
FINE_SIZES_PER_DOUBLING = 4

Sizes = Mapping[str, int]


def round_up_size(size: int, min_size: int = 1, sizes_per_doubling: int = 1) -> int:
    """Round `size` up to the next of `sizes_per_doubling` equal steps between powers of two."""
    if size <= min_size:
        return min_size
    lower_power = 1 << ((size - 1).bit_length() - 1)
    step = max(lower_power // sizes_per_doubling, 1)
    return math.ceil(size / step) * step


def round_up_column_count(count: int, min_count: int) -> int:
    """Round up to a power of two if there are few columns, and otherwise by at most a quarter."""
    sizes_per_doubling = 1 if count <= MAX_COARSE_COLUMNS else FINE_SIZES_PER_DOUBLING
    return round_up_size(count, min_count, sizes_per_doubling)


def choose_regression_buckets(period_count: int, term_count: int) -> dict[str, int]:
    """Return the padded sizes of the dimensions `time` and `term`."""
    coarse = {
        "time": round_up_size(period_count, MIN_PERIOD_BUCKET),
        "term": round_up_size(term_count, MIN_TERM_BUCKET),
    }
    if math.prod(coarse.values()) <= MAX_COARSE_CELLS and period_count <= 2 * MIN_PERIOD_BUCKET:
        return coarse
    if period_count * term_count > MAX_PADDED_CELLS:
        return {"time": period_count, "term": term_count}
    return {
        "time": round_up_size(period_count, 1, FINE_SIZES_PER_DOUBLING),
        "term": round_up_column_count(term_count, 4),
    }


def _read_dims(annotation: Any) -> tuple[str, ...]:
    """Return the fixed dimension names of an array annotation, or of the first in a union."""
    for member in (annotation, *typing.get_args(annotation)):
        if hasattr(member, "dim_str"):
            return tuple(name for name in member.dim_str.split() if not name.startswith("*"))
    return ()


@functools.cache
def _get_field_dims(node_type: type) -> dict[str, tuple[str, ...]]:
    """Return the dimension names of each field of a named tuple or dataclass."""
    if dataclasses.is_dataclass(node_type):
        return {field.name: _read_dims(field.type) for field in dataclasses.fields(node_type)}
    return {name: _read_dims(hint) for name, hint in node_type.__annotations__.items()}


def resize_array(values: Any, dims: tuple[str, ...], sizes: Sizes) -> Any:
    """Pad or truncate each axis of `values` whose name is in `sizes`."""
    names = (BATCH_DIM,) * (values.ndim - len(dims)) + dims
    shape = tuple(sizes.get(name, size) for name, size in zip(names, values.shape, strict=True))
    if shape == values.shape:
        return values
    xp = get_namespace(values)
    truncated = xp.asarray(values)[tuple(map(slice, shape))]
    return set_at(xp.zeros(shape, values.dtype), tuple(map(slice, truncated.shape)), truncated)


def resize_tree[Tree](tree: Tree, sizes: Sizes) -> Tree:
    """Pad or truncate the named dimensions of a tree of named tuples, dataclasses and tuples."""

    def resize_node(node: Any, dims: tuple[str, ...]) -> Any:
        if hasattr(node, "shape") and not dataclasses.is_dataclass(node):
            return resize_array(node, dims, sizes)
        if type(node) is tuple:
            return tuple(resize_node(item, dims) for item in node)
        if not isinstance(node, tuple) and not dataclasses.is_dataclass(node):
            return node
        node_type: Any = type(node)
        fields = {
            name: resize_node(getattr(node, name), field_dims)
            for name, field_dims in _get_field_dims(node_type).items()
        }
        if isinstance(node, tuple):
            return node_type(**fields)
        resized = copy.copy(node)
        for name, value in fields.items():
            object.__setattr__(resized, name, value)
        return resized

    resized: Tree = resize_node(tree, ()) if sizes else tree
    return resized


def truncate_like[Tree](padded: Tree, original: Tree) -> Tree:
    """Truncate each leaf of `padded` to the shape of the same leaf of `original`."""

    def truncate_leaf(values: Any, like: Any) -> Any:
        return values if values.shape == like.shape else values[tuple(map(slice, like.shape))]

    return jax.tree.map(truncate_leaf, padded, original)


def call_padded[Output](
    function: Callable[..., Output], sizes: Sizes, padded_sizes: Sizes, *arguments: Any
) -> Output:
    """Call a compiled `function` at `padded_sizes`, and truncate its output to `sizes`.

    Under a transformation the shapes are fixed, so nothing is padded.
    """
    if is_under_transformation():
        return function(*arguments)
    return resize_tree(copy_to_host(function(*resize_tree(arguments, padded_sizes))), sizes)
