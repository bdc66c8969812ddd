"""Products with a design matrix C whose rows are sparse.

Besides its dense columns, each row lies in one *cell* of each spline, where its entries are the
powers of its position, and in one cell of each grouping, where its entry is 1. The cost of a
product therefore does not depend on the number of knots or groups. Coefficients are stored in
*tables* indexed by cell and power; a pair of blocks has a table indexed by pairs of cells.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from vbjax.backend.buckets import resize_array
from vbjax.backend.namespace import get_namespace, is_eager
from vbjax.models.splines.arrowhead import ArrowheadMatrix, LowRankCovariance, Vector
from vbjax.models.splines.cubic_splines import POWER_COUNT
from vbjax.models.splines.moments import Moments, RowValues
from vbjax.typing import Array

MAX_UNROLLED_TERMS = 32


class SparseBlock(NamedTuple):
    """Terms of one kind, whose cells are numbered consecutively. Groupings have no `position`."""

    cell: Int[Array, "*chunk term row"]
    position: Float[Array, "*chunk term row"] | None

    @property
    def width(self) -> int:
        """The number of entries that a row has in each term."""
        return 1 if self.position is None else POWER_COUNT

    def select_terms(self, indices: np.ndarray) -> "SparseBlock":
        """Return the block of the terms at `indices`."""
        position = None if self.position is None else self.position[indices]
        return SparseBlock(self.cell[indices], position)

    def evaluate_polynomial(self, coefficients: Sequence[Array]) -> Array:
        """Evaluate at each position by Horner's rule. `coefficients` may have trailing axes."""
        value = coefficients[-1]
        if self.position is not None:
            position = self.position.reshape(value.shape[:2] + (1,) * (value.ndim - 2))
            for coefficient in coefficients[-2::-1]:
                value = value * position + coefficient
        return value

    def multiply_table(self, table: Float[Array, "cell width ..."]) -> Float[Array, "row ..."]:
        """Return the product of the block and the coefficients in `table`."""
        coefficients = [_gather_rows(table[:, power], self.cell) for power in range(self.width)]
        return _sum_terms(self.evaluate_polynomial(coefficients))

    def compute_powers(self, dtype: np.dtype) -> Float[Array, "term row width"]:
        """Return the nonzero entries of each row: the powers of its position, or 1."""
        if self.position is None:
            return jnp.ones((*self.cell.shape, 1), dtype)
        position = self.position[..., None]
        exponent = np.arange(POWER_COUNT)[None, None]
        linear_factor = jnp.where(exponent % 2 == 1, position, 1)
        quadratic_factor = jnp.where(exponent > 1, position * position, 1)
        return linear_factor * quadratic_factor


def _gather_rows(table: Array, index: Array) -> Array:
    xp = get_namespace(table, index)
    table = xp.asarray(table)
    if is_eager(xp):
        return table[index]
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _scatter_add(table: Array, index: Array, updates: Array) -> Array:
    return table.at[index].add(updates, mode="promise_in_bounds", wrap_negative_indices=False)


def _sum_terms(terms: Array) -> Array:
    """Sum over the first axis. XLA fuses unrolled additions with their operands, not reductions."""
    return sum(terms[1:], terms[0]) if len(terms) <= MAX_UNROLLED_TERMS else terms.sum(axis=0)


class CellTables(NamedTuple):
    """A vector and a symmetric matrix, indexed by the cells of a `SparseDesign`.

    Attributes
    ----------
    vector
        The vector's entries for the dense columns, and then its table for each block.
    dense
        The matrix's dense columns, in the same layout.
    pairs
        The matrix's table for each pair of blocks, indexed by (cell, cell), power and power.
    tail
        The matrix's diagonal in the tail.
    """

    vector: list[Array]
    dense: list[Array]
    pairs: list[Array]
    tail: Float[Array, " tail"]

    def resize_dense(self, size: int) -> "CellTables":
        """Pad the dense columns with zeros, or truncate them, to `size`."""
        if size == len(self.vector[0]):
            return self
        sizes = {"column": size}
        vector, square, *cross = self.vector[0], *self.dense
        return self._replace(
            vector=[resize_array(vector, ("column",), sizes), *self.vector[1:]],
            dense=[
                resize_array(square, ("column", "column"), sizes),
                *(resize_array(table, ("column",), sizes) for table in cross),
            ],
        )


class _BlockPair(NamedTuple):
    """The pairs of terms of two blocks, their table cells, and their counts in a symmetric sum."""

    left: SparseBlock
    right: SparseBlock
    cell: Int[Array, "pair row"]
    multiplicity: np.ndarray


class SparseDesign(NamedTuple):
    """The design matrix C. If its `CellLayout` has a tail, the last block is that tail."""

    dense: Float[Array, "*chunk row column"]
    blocks: tuple[SparseBlock, ...]

    def multiply_tables(self, vector: Sequence[Array]) -> Array:
        """Return C v, for v laid out as `CellTables.vector`, with an optional trailing axis."""
        products = [
            block.multiply_table(table)
            for block, table in zip(self.blocks, vector[1:], strict=True)
        ]
        return sum(products, self.dense @ vector[0])

    def compute_moments(self, tables: CellTables) -> Moments:
        """Return C m and the diagonal of C S C', for the vector m and matrix S in `tables`."""
        # By symmetry, each product of a dense column and a block occurs twice.
        dense_columns = [tables.dense[0], *(2 * table for table in tables.dense[1:])]
        variance = (self.multiply_tables(dense_columns) * self.dense).sum(axis=1)
        for pair, table in zip(self._generate_block_pairs(tables), tables.pairs, strict=True):
            coefficients = [
                [_gather_rows(table[:, j, k], pair.cell) for k in range(pair.right.width)]
                for j in range(pair.left.width)
            ]
            right_products = [pair.right.evaluate_polynomial(row) for row in coefficients]
            quadratic_forms = pair.left.evaluate_polynomial(right_products)
            variance += _sum_terms(quadratic_forms * pair.multiplicity)
        if len(tables.tail):
            variance += _gather_rows(tables.tail, self.blocks[-1].cell[0])
        return Moments(self.multiply_tables(tables.vector), variance)

    def accumulate_cross_products(
        self, sums: CellTables, values: RowValues, weights: RowValues
    ) -> CellTables:
        """Add C' values and C' diag(weights) C to `sums`, with each pair's multiplicity."""
        weighted_dense = self.dense * weights[:, None]
        vector = [sums.vector[0] + values @ self.dense]
        dense = [sums.dense[0] + weighted_dense.T @ self.dense]
        for index, block in enumerate(self.blocks, 1):
            powers = block.compute_powers(values.dtype)
            vector_updates = powers * values[None, :, None]
            vector.append(_scatter_add(sums.vector[index], block.cell, vector_updates))
            dense_updates = powers[..., None] * weighted_dense[None, :, None]
            dense.append(_scatter_add(sums.dense[index], block.cell, dense_updates))

        pairs = []
        for pair, table in zip(self._generate_block_pairs(sums), sums.pairs, strict=True):
            pair_weights = weights[None] * pair.multiplicity
            left = pair.left.compute_powers(values.dtype) * pair_weights[..., None]
            right = pair.right.compute_powers(values.dtype)
            pairs.append(_scatter_add(table, pair.cell, left[..., None] * right[:, :, None]))

        tail = sums.tail
        if len(tail):
            tail = _scatter_add(tail, self.blocks[-1].cell[0], weights)
        return CellTables(vector, dense, pairs, tail)

    def _generate_block_pairs(self, tables: CellTables) -> Iterator[_BlockPair]:
        for i, j in _list_block_pairs(len(self.blocks), has_tail=len(tables.tail) > 0):
            term_counts = len(self.blocks[i].cell), len(self.blocks[j].cell)
            if i == j:
                left_terms, right_terms = np.triu_indices(term_counts[0])
            else:
                left_terms, right_terms = np.indices(term_counts).reshape(2, -1)
            left = self.blocks[i].select_terms(left_terms)
            right = self.blocks[j].select_terms(right_terms)
            right_cell_count = len(tables.vector[1 + j])
            is_diagonal = (left_terms == right_terms) & (i == j)
            multiplicity = np.where(is_diagonal, 1, 2).astype(self.dense.dtype)[:, None]
            yield _BlockPair(left, right, left.cell * right_cell_count + right.cell, multiplicity)


def _list_block_pairs(block_count: int, has_tail: bool) -> list[tuple[int, int]]:
    """Return the pairs i <= j, except for the tail with itself, which is diagonal."""
    head_block_count = block_count - 1 if has_tail else block_count
    return [(i, j) for i in range(head_block_count) for j in range(i, block_count)]


# Not an Equinox module, whose every method call costs more than these small NumPy operations.
@final
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CellLayout:
    """The linear map from a vector of coefficients to tables.

    Attributes
    ----------
    dense_size
        The number of leading coefficients, which belong to the dense columns.
    block_maps
        For each block except the tail, the table of each unit vector of head coefficients.
    tail_size
        The number of trailing coefficients, which are the groups of the last block.
    """

    dense_size: int = dataclasses.field(metadata={"static": True})
    block_maps: tuple[Float[Array, "_cell _width head"], ...]
    tail_size: int = dataclasses.field(metadata={"static": True})

    def tabulate_vector(self, coefficients: Array) -> list[Array]:
        """Return `coefficients`, with an optional trailing axis, as in `CellTables.vector`."""
        head_size = len(coefficients) - self.tail_size
        tables = [coefficients[: self.dense_size]]
        tables += [block_map @ coefficients[:head_size] for block_map in self.block_maps]
        if self.tail_size:
            tables.append(coefficients[head_size:, None])
        return tables

    def tabulate_gaussian(self, mean: Vector, covariance: LowRankCovariance) -> CellTables:
        """Return the tables of the vector `mean` and the matrix `covariance`."""
        xp = get_namespace(self, mean, covariance)
        roots = self.tabulate_vector(covariance.root)
        dense = [root @ roots[0].T for root in roots]
        pairs = []
        for i, j in _list_block_pairs(len(roots) - 1, has_tail=self.tail_size > 0):
            pair = xp.tensordot(roots[1 + i], roots[1 + j], (2, 2)).transpose(0, 2, 1, 3)
            pairs.append(pair.reshape(-1, *pair.shape[2:]))
        tail = covariance.variance[len(mean) - self.tail_size :]
        return CellTables(self.tabulate_vector(mean), dense, pairs, tail)

    def make_zero_tables(self, dtype: np.dtype) -> CellTables:
        """Return tables of zeros, in NumPy."""
        cell_shapes = [block_map.shape[:2] for block_map in self.block_maps]
        cell_shapes += [(self.tail_size, 1)] if self.tail_size else []
        pair_shapes = [
            (cell_shapes[i][0] * cell_shapes[j][0], cell_shapes[i][1], cell_shapes[j][1])
            for i, j in _list_block_pairs(len(cell_shapes), has_tail=self.tail_size > 0)
        ]
        vector_shapes = [(self.dense_size,), *cell_shapes]
        dense_shapes = [(*shape, self.dense_size) for shape in vector_shapes]
        vector, dense, pairs, (tail,) = (
            [cast(Array, np.zeros(shape, dtype)) for shape in shapes]
            for shapes in (vector_shapes, dense_shapes, pair_shapes, [(self.tail_size,)])
        )
        return CellTables(vector, dense, pairs, tail)

    def assemble_cross_products(self, sums: CellTables) -> tuple[Vector, ArrowheadMatrix]:
        """Return C' values and C' diag(weights) C from the sums of `accumulate_cross_products`."""
        xp = get_namespace(sums)
        head_size = self.block_maps[0].shape[2] if self.block_maps else self.dense_size
        dense_map = np.eye(self.dense_size, head_size, dtype=sums.tail.dtype)
        vector = sums.vector[0] @ dense_map
        head = xp.matmul(dense_map.T, sums.dense[0]) @ dense_map
        if self.tail_size:
            border = sums.dense[-1][:, 0] @ dense_map
        else:
            border = xp.zeros((0, head_size), dense_map.dtype)

        cell_and_power = ((0, 1), (0, 1))
        for index, block_map in enumerate(self.block_maps, 1):
            vector += xp.tensordot(sums.vector[index], block_map, 2)
            head += 2 * xp.tensordot(block_map, sums.dense[index], cell_and_power) @ dense_map

        block_pairs = _list_block_pairs(len(sums.vector) - 1, has_tail=self.tail_size > 0)
        for (i, j), table in zip(block_pairs, sums.pairs, strict=True):
            table = table.reshape(len(self.block_maps[i]), -1, *table.shape[1:])
            left_product = xp.tensordot(table, self.block_maps[i], ((0, 2), (0, 1)))
            if j < len(self.block_maps):
                head += xp.tensordot(left_product, self.block_maps[j], cell_and_power)
            else:
                border += left_product[:, 0] / 2
        if self.tail_size:
            vector = xp.concatenate([vector, sums.vector[-1][:, 0]])
        return vector, ArrowheadMatrix((head + head.T) / 2, border, sums.tail)
