"""Factorisations of symmetric matrices, for NumPy and for traced arrays.

The derivatives of the Cholesky factor and of its inverse are matrix products with that inverse,
which the callers compute anyway, so differentiation adds no triangular solve.
"""

__lazy_modules__ = ["scipy.linalg"]

from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Bool, Float
from scipy.linalg import eigh, get_lapack_funcs

from vbjax.backend.namespace import get_namespace, is_traced, stop_gradient
from vbjax.backend.precision import use_full_matmul_precision
from vbjax.backend.threads import with_one_blas_thread
from vbjax.typing import Array, Flag

# A partial eigendecomposition that skips fewer eigenvalues saves less than importing SciPy costs.
MIN_SKIPPED_EIGENVALUES = 50

SquareMatrices = Float[Array, "*batch n n"]


@jax.custom_jvp
def _traced_cholesky(matrices: Array) -> Array:
    return lax.linalg.cholesky(matrices, symmetrize_input=False)


@_traced_cholesky.defjvp
@use_full_matmul_precision
def _cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    lower = _traced_cholesky(*primals)
    whitener = _traced_invert_lower(lower)
    whitened = whitener @ tangents[0] @ whitener.mT
    return lower, lower @ (jnp.tril(whitened) + jnp.tril(whitened, -1)) / 2


@jax.custom_jvp
def _traced_invert_lower(lower: Array) -> Array:
    identity = jnp.eye(lower.shape[-1], dtype=lower.dtype)
    return solve_triangular(lower, jnp.broadcast_to(identity, lower.shape), lower=True)


@_traced_invert_lower.defjvp
@use_full_matmul_precision
def _invert_lower_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    whitener = _traced_invert_lower(*primals)
    return whitener, -whitener @ tangents[0] @ whitener


def cholesky(matrices: SquareMatrices) -> SquareMatrices:
    """Return the lower triangular L with L L' = S, for each positive definite S in `matrices`."""
    if is_traced(matrices):
        return _traced_cholesky(matrices)
    return cast(Array, np.linalg.cholesky(matrices))


def cholesky_or_nan(matrices: Float[Array, "batch n n"]) -> Float[Array, "batch n n"]:
    """Return `cholesky`, but as under JAX with NaN for a matrix that is not positive definite."""
    try:
        return cholesky(matrices)
    except np.linalg.LinAlgError:
        if len(matrices) == 1:
            return cast(Array, np.full_like(matrices, np.nan))
        return cast(Array, np.concatenate([cholesky_or_nan(matrix[None]) for matrix in matrices]))


def invert_lower(lower: SquareMatrices) -> SquareMatrices:
    """Return the inverse of each lower triangular matrix in `lower`."""
    if is_traced(lower):
        return _traced_invert_lower(lower)
    return cast(Array, np.linalg.inv(lower))


def compute_whitener(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Return L^-1, where L L' is `matrix`. It is NaN unless `matrix` is positive definite."""
    if is_traced(matrix):
        return invert_lower(cholesky(matrix))
    factorize, invert = get_lapack_funcs(("potrf", "trtri"), (matrix,))
    # LAPACK's arrays are column-major, so it works on the transposes without copying them.
    upper, failed_pivot = factorize(matrix.T)
    whitener = invert(upper, overwrite_c=True)[0].T
    return cast(Array, np.full_like(whitener, np.nan) if failed_pivot else whitener)


def invert_positive_definite(matrices: SquareMatrices) -> SquareMatrices:
    """Return the inverse of each positive definite matrix in `matrices`."""
    whitener = invert_lower(cholesky(matrices))
    return whitener.mT @ whitener


def invert_with_log_determinant(
    matrices: SquareMatrices,
) -> tuple[SquareMatrices, Float[Array, "*batch"]]:
    """Return the inverse and the log determinant of each positive definite matrix."""
    xp = get_namespace(matrices)
    if not is_traced(matrices):
        # Unlike NumPy's Cholesky, its LU does not raise if rounding breaks positive definiteness.
        return xp.linalg.inv(matrices), xp.linalg.slogdet(matrices).logabsdet
    lower = cholesky(matrices)
    whitener = invert_lower(lower)
    return whitener.mT @ whitener, 2 * xp.log(lower.diagonal(axis1=-2, axis2=-1)).sum(axis=-1)


def solve(
    matrices: SquareMatrices, columns: Float[Array, "*batch n k"]
) -> Float[Array, "*batch n k"]:
    """Return S^-1 `columns`, for each positive definite S in `matrices`."""
    if not is_traced((matrices, columns)):
        return cast(Array, np.linalg.solve(matrices, columns))
    whitener = invert_lower(cholesky(matrices))
    return whitener.mT @ (whitener @ columns)


def compute_eigenpairs(
    matrix: Float[Array, "n n"],
) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
    """Return the eigenvalues, in ascending order, and the eigenvectors of a symmetric matrix.

    Do not differentiate it: the derivative is not finite at a repeated eigenvalue.
    """
    values, vectors = get_namespace(matrix).linalg.eigh(matrix)
    return values, vectors


def compute_leading_eigenpairs(
    matrix: Float[Array, "n n"], count: int
) -> tuple[Float[Array, " count"], Float[Array, "n count"]]:
    """Return the `count` largest eigenvalues of a symmetric matrix, and their eigenvectors.

    First derivatives are exact, even if the other eigenvalues are repeated.
    """
    size = len(matrix)
    if not is_traced(matrix):
        if size < count + MIN_SKIPPED_EIGENVALUES:
            values, vectors = compute_eigenpairs(matrix)
        else:
            # SciPy bundles a separate BLAS, whose threads would compete with NumPy's.
            decompose = partial(eigh, subset_by_index=(size - count, size - 1), check_finite=False)
            values, vectors = with_one_blas_thread(decompose, matrix)
        return values[::-1][:count], vectors[:, ::-1][:, :count]
    constant = lax.stop_gradient(matrix)
    values, vectors = compute_eigenpairs(constant)
    values = values[::-1]
    vectors = vectors[:, ::-1]
    # First-order perturbation theory: `perturbation` is zero, but has the derivative of `matrix`.
    perturbation = vectors.T @ ((matrix - constant) @ vectors[:, :count])
    eigengaps = values[None, :count] - values[:, None]
    rotation = perturbation / jnp.where(eigengaps == 0, jnp.inf, eigengaps)
    return values[:count] + perturbation.diagonal(), vectors[:, :count] + vectors @ rotation


def is_positive_definite(matrices: SquareMatrices) -> Flag:
    """Return whether all `matrices` are positive definite, and symmetric to within rounding."""
    xp = get_namespace(matrices)
    constant = stop_gradient(matrices)
    try:
        lower = cholesky(constant)
    except np.linalg.LinAlgError:  # JAX returns NaN instead
        return np.False_
    return xp.isfinite(lower).all() & xp.allclose(matrices, matrices.mT, atol=0)


def compute_left_singular_pairs(
    matrix: Float[Array, "row column"],
) -> tuple[Float[Array, "row rank"], Float[Array, " rank"]]:
    """Return the left singular vectors and the singular values, in descending order.

    They come from the smaller Gram matrix, and are zero where it cannot resolve the singular
    value. Do not differentiate them.
    """
    xp = get_namespace(matrix)
    is_wide = matrix.shape[0] <= matrix.shape[1]
    gram = matrix @ matrix.T if is_wide else matrix.T @ matrix
    eigenvalues, eigenvectors = compute_eigenpairs(gram)
    eigenvalues = eigenvalues[::-1]
    eigenvectors = eigenvectors[:, ::-1]
    is_resolved = eigenvalues > 10 * len(gram) * xp.finfo(matrix.dtype).eps * eigenvalues[0]
    singular_values = xp.sqrt(xp.where(is_resolved, eigenvalues, 1))
    left_vectors = eigenvectors if is_wide else matrix @ eigenvectors / singular_values[None]
    return xp.where(is_resolved[None], left_vectors, 0), xp.where(is_resolved, singular_values, 0)


def find_dependent_columns(matrix: Float[Array, "row column"]) -> Bool[Array, " column"]:
    """Return a mask of the columns that are, to rounding, linear combinations of earlier ones."""
    gram = stop_gradient(matrix.T @ matrix)
    squared_norms = gram.diagonal()
    ridge = float(np.finfo(matrix.dtype).eps) ** 0.85
    # A dependent column's pivot is the ridge times one plus its squared coefficients.
    pivots = cholesky(gram + ridge * get_namespace(gram).diag(squared_norms)).diagonal() ** 2
    return ~(pivots > 100 * ridge * squared_norms)


def compute_gram_whitener(matrix: Float[Array, "row n"]) -> Float[Array, "n n"]:
    """Return L^-1, where L L' = A'A and A is `matrix`, which has full column rank.

    It uses a QR decomposition, since forming A'A would square the condition number.
    """
    xp = get_namespace(matrix)
    upper = xp.linalg.qr(stop_gradient(matrix), mode="r")
    constant_whitener = invert_lower(upper.T * xp.sign(xp.diag(upper))[None])
    # This second pass changes the value only by rounding, but it provides the derivative.
    basis = matrix @ constant_whitener.T
    return compute_whitener(basis.T @ basis) @ constant_whitener
