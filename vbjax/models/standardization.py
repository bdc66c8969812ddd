"""Standardisation of a regression, so that no prior or tolerance is in the data's units.

Every column is divided by its root mean square. A constant column is the intercept. If there is
one, `y` and the other columns are centred first, so results are also invariant to their origins.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jaxtyping import Bool, Float

from vbjax.backend.namespace import get_namespace
from vbjax.data import RegressionData
from vbjax.typing import Array, Paths, Scalar, Series, TermVector
from vbjax.validation import Check

Coefficients = Float[Array, "*batch term"]


class Scaling(NamedTuple):
    """The affine map from the data's units to standardised units.

    The standardised outcome is `(y - y_centre) / y_scale`, and likewise for `X`. `intercept` holds
    the reciprocal of the constant column's value at that column's index, and zero elsewhere.
    """

    y_centre: Scalar
    y_scale: Scalar
    x_centre: TermVector
    x_scale: TermVector
    intercept: TermVector

    @property
    def coefficient_scale(self) -> TermVector:
        """The value, in the data's units, of a standardised coefficient of one."""
        xp = get_namespace(self.x_scale)
        return self.y_scale / xp.where(self.x_scale == 0, 1, self.x_scale)  # 0 is padding

    @property
    def intercept_loadings(self) -> TermVector:
        """The weight of each standardised coefficient in the intercept in the data's units."""
        xp = get_namespace(self.intercept)
        centring_loadings = -self.coefficient_scale * self.x_centre * self.intercept.sum()
        return xp.where(self.intercept != 0, self.coefficient_scale, centring_loadings)

    def standardize_outcome(self, y: Series) -> Series:
        """Return `y` in standardised units."""
        return (y - self.y_centre) / self.y_scale

    def standardize_predictors(self, X: Paths) -> Paths:
        """Return `X` in standardised units."""
        return (X - self.x_centre[None]) / self.x_scale[None]

    def unstandardize_coefficients(self, standardized: Coefficients) -> Coefficients:
        """Return standardised coefficients in the data's units."""
        xp = get_namespace(self.intercept, standardized)
        leading_axes = (None,) * (standardized.ndim - 1)
        intercept = standardized @ self.intercept_loadings + self.y_centre * self.intercept.sum()
        slopes = standardized * self.coefficient_scale[leading_axes]
        return xp.where(self.intercept[leading_axes] != 0, intercept[..., None], slopes)


def is_constant(values: Array, observed: Array) -> Array:
    """Return whether each column of `values` is constant, up to rounding, in `observed` rows."""
    xp = get_namespace(values, observed)
    maximum = xp.where(observed[:, None], values, -xp.inf).max(axis=0)
    minimum = xp.where(observed[:, None], values, xp.inf).min(axis=0)
    return maximum - minimum <= 8 * xp.finfo(values.dtype).eps * abs(maximum)


def _find_intercepts(data: RegressionData) -> Bool[Array, " term"]:
    """Return a mask of the columns that are constant and not zero."""
    is_nonzero = ((data.X != 0) & data.observed[:, None]).any(axis=0)
    return is_constant(data.X, data.observed) & is_nonzero


def check_outcome_varies(y: Array, observed: Array) -> Check:
    """Return the check that `y` is not constant in the `observed` rows."""
    return Check(
        is_constant(y[:, None], observed).any(),
        "The outcome never varies, so the model cannot be estimated. Check the column.",
    )


def generate_checks(data: RegressionData) -> Iterator[Check]:
    """Yield the checks that `data` can be standardised."""
    yield check_outcome_varies(data.y, data.observed)
    is_intercept = _find_intercepts(data)
    yield Check(
        is_intercept & (is_intercept.cumsum() > 1),
        "The predictor {term} is constant, and so is another (the intercept). Remove one.",
        ("term",),
    )


def make_identity_scaling(data: RegressionData) -> Scaling:
    """Return the scaling that leaves `data` unchanged."""
    xp = get_namespace(data)
    zeros = xp.zeros_like(data.X[0])
    ones = xp.ones_like(zeros)
    return Scaling(
        y_centre=zeros[0], y_scale=ones[0], x_centre=zeros, x_scale=ones, intercept=zeros
    )


def compute_scaling(
    data: RegressionData, has_known_state_variance: Bool[Array, " term"]
) -> Scaling:
    """Return the scaling that gives `y` and each predictor a mean square of one where observed.

    Centring `X` moves the slopes' time variation into the intercept, so `X` is not centred if
    `has_known_state_variance` marks the intercept.
    """
    xp = get_namespace(data, has_known_state_variance)
    observed = data.observed[:, None]

    def compute_mean(values: Array) -> Array:
        return xp.where(observed, values, 0).sum(axis=0) / observed.sum(dtype=values.dtype)

    def compute_scale(values: Array) -> Array:
        mean_square = compute_mean(values**2)
        return xp.sqrt(xp.where(mean_square > 0, mean_square, 1))

    y = xp.where(observed, data.y[:, None], 0)
    X = xp.where(observed, data.X, 0)
    is_intercept = _find_intercepts(data)
    is_centred = (is_intercept & ~has_known_state_variance).any() & ~is_intercept
    y_centre = xp.where(is_intercept.any(), compute_mean(y), 0)
    x_centre = xp.where(is_centred, compute_mean(X), 0)
    intercept_value = xp.where(is_intercept, compute_mean(X), 1)
    return Scaling(
        y_centre=y_centre[0],
        y_scale=compute_scale(y - y_centre[None])[0],
        x_centre=x_centre,
        x_scale=compute_scale(X - x_centre[None]),
        intercept=xp.where(is_intercept, 1 / intercept_value, 0),
    )
