"""Selection uncertainty among highly correlated predictors.

Each selected predictor represents a group of unselected predictors that are correlated with it,
and exactly one member of the group receives its coefficient path. The choice of member has little
effect on the fitted values, but a large one on the coefficients.
"""

from typing import NamedTuple

from jaxtyping import Bool, Float

from vbjax.backend.indexing import add_at, find_largest
from vbjax.backend.namespace import get_namespace, get_special_namespace, stop_gradient
from vbjax.backend.reductions import compute_segment_max
from vbjax.statespace.smoother.moments import Factorization
from vbjax.typing import Array, Paths, Series, TermVector

MAX_GROUPS = 32
MIN_CORRELATION = 0.5

TermMatrix = Float[Array, "term term"]
PathDraws = Float[Array, "draw time term"]


class CollinearGroups(NamedTuple):
    """A random reassignment of each representative's path to one member of its group.

    A predictor that is not a representative also keeps its original path.

    Attributes
    ----------
    representative
        The index of each predictor's representative, stored as a float.
    probability
        The probability that the predictor receives its representative's path.
    multiplier
        The factor by which that path is then multiplied.
    """

    representative: TermVector
    probability: TermVector
    multiplier: TermVector

    def _gather_representatives(self, values: Array) -> Array:
        return values[..., self.representative.astype(int)]

    def _sum_by_group(self, values: Array) -> Array:
        zeros = get_namespace(values).zeros_like(values)
        return add_at(zeros, (..., self.representative.astype(int)), values)

    @property
    def _is_member(self) -> Bool[Array, " term"]:
        indices = get_namespace(self.representative).arange(len(self.representative))
        return self.representative.astype(int) != indices

    def redistribute(self, values: Array, weights: Array) -> Array:
        """Return `weights` times the representative's `values`, plus a non-representative's."""
        xp = get_namespace(self, values)
        keeps_values = xp.broadcast_to(self._is_member, values.shape)
        received = xp.broadcast_to(weights, values.shape) * self._gather_representatives(values)
        return xp.where(keeps_values, values, 0) + received

    def transform_mean(self, mean: Array) -> Array:
        """Return the mean after reassignment."""
        return self.redistribute(mean, self.probability * self.multiplier)

    def transform_variance(self, mean: Paths, variance: Paths) -> Paths:
        """Return the variance after reassignment, given the moments before it."""
        indicator_variance = self.probability * (1 - self.probability) * self.multiplier**2
        between_variance = indicator_variance[None] * self._gather_representatives(mean) ** 2
        within_variance = self.redistribute(variance, self.probability * self.multiplier**2)
        return within_variance + between_variance

    def transform_covariance(self, mean: TermVector, covariance: TermMatrix) -> TermMatrix:
        """Return one period's covariance after reassignment.

        It omits the product of the assignment's variance and the coefficients' variance.
        """
        xp = get_namespace(self, mean)
        received = self.multiplier * self._gather_representatives(mean)
        expected = self.probability * received
        is_same_group = self.representative[:, None] == self.representative[None]
        mean_products = xp.where(is_same_group, xp.outer(expected, expected), 0)
        within_covariance = self.transform_mean(self.transform_mean(covariance).T)
        return within_covariance + xp.diag(self.probability * received**2) - mean_products

    def decompose_combination(self, loadings: TermVector, mean: Paths) -> tuple[TermVector, Series]:
        """Decompose a linear combination of the reassigned paths.

        Return its loadings on the original paths, and the variance that the reassignment adds.
        """
        original_loadings = get_namespace(self, loadings).where(self._is_member, loadings, 0)
        original_loadings += self._sum_by_group(self.probability * self.multiplier * loadings)
        contribution = (loadings * self.multiplier)[None] * self._gather_representatives(mean)
        group_mean = self._sum_by_group(self.probability[None] * contribution)
        deviation = contribution - self._gather_representatives(group_mean)
        return original_loadings, deviation**2 @ self.probability

    def draw_reassignment(
        self, normals: Float[Array, "draw 1 term"], paths: PathDraws
    ) -> PathDraws:
        """Assign each representative's path to one random member of its group, in each draw."""
        xp = get_namespace(self, paths)
        # The member with the earliest exponential arrival time is a categorical draw.
        scores = self.probability[None, None] / -get_special_namespace(normals).log_ndtr(normals)
        is_recipient = scores == compute_segment_max(scores, self.representative.astype(int))
        return self.redistribute(paths, xp.where(is_recipient, self.multiplier[None, None], 0))


def find_collinear_groups(
    X: Paths,
    mean: Paths,
    is_selected: Bool[Array, " term"],
    is_candidate: Bool[Array, " term"],
    factorization: Factorization,
    whitened_y: Series,
) -> CollinearGroups:
    """Group each candidate with the selected predictor that is most correlated with it.

    A member's probability is proportional to the likelihood when it replaces its representative.
    The columns of `X` must have a mean square of one where `y` is observed.
    """
    xp = get_namespace(X, mean)
    observed = factorization.system.observed
    term_count = X.shape[1]
    indices = xp.arange(term_count)
    X = xp.where(observed[:, None], X, 0)
    observation_count = observed.sum(dtype=X.dtype)

    contribution = xp.where(is_selected, ((X * mean) ** 2).sum(axis=0), -1)
    largest = find_largest(contribution, min(MAX_GROUPS, term_count))
    correlations = X.T @ X[:, largest] / observation_count
    correlations = xp.where(is_selected[largest][None], correlations, 0)
    nearest = xp.argmax(xp.abs(correlations), axis=1)
    correlation = correlations[indices, nearest]
    is_member = is_candidate & (xp.abs(correlation) > MIN_CORRELATION)
    representative = xp.where(is_member, largest[nearest], indices)
    multiplier = xp.where(is_member, correlation, 1)

    # The replacement adds to the errors the member's component orthogonal to its representative.
    orthogonal_part = X[:, representative] - X / multiplier[None]
    added_errors = factorization.whiten(orthogonal_part * mean[:, representative])
    log_odds = -(whitened_y @ added_errors) - (added_errors**2).sum(axis=0) / 2
    odds = xp.exp(log_odds - compute_segment_max(stop_gradient(log_odds), representative))
    total_odds = add_at(xp.zeros_like(odds), representative, odds)[representative]
    return CollinearGroups(representative.astype(X.dtype), odds / total_odds, multiplier)
