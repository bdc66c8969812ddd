"""The base class of the time-varying regressions: their shared options and checks."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

import equinox as eqx
import numpy as np
from numpy.typing import ArrayLike

from vbjax.backend.buckets import choose_regression_buckets
from vbjax.backend.conversion import as_array, cast_tree
from vbjax.backend.indexing import set_at
from vbjax.backend.namespace import get_namespace
from vbjax.data import RegressionData
from vbjax.inference.coordinate_ascent import AbstractSweepModel
from vbjax.inference.model import LoopInputs, replace_static_fields
from vbjax.models.regression.data import StandardizedRegression
from vbjax.models.regression.term_options import Term, find_term_index, read_terms
from vbjax.models.standardization import Scaling
from vbjax.posterior.fit import Uncertainty
from vbjax.statespace.smoother.moments import choose_form
from vbjax.typing import Array, TermVector
from vbjax.validation import Check, Labels, check_positive, require_shape

StateVarianceOption = ArrayLike | Mapping[Term, float] | None


class AbstractDynamicRegression(AbstractSweepModel):
    """A regression with time-varying coefficients, selection and a time-varying noise variance.

    Attributes
    ----------
    state_variance_terms
        The keys of `state_variance` if it was given as a dict, and otherwise None.
    hyperparameters
        The names of the fields that must be positive numbers.
    """

    exempt: tuple[Term, ...] = eqx.field(static=True)
    state_variance_terms: tuple[Term, ...] | None = eqx.field(static=True)
    variance: Array | None
    state_variance: Array | None

    data_type: ClassVar[type] = RegressionData
    uncertainty: ClassVar[Uncertainty] = "variational"
    has_numpy_stages: ClassVar[bool] = True
    hyperparameters: ClassVar[tuple[str, ...]]
    dims: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "coef": ("time", "term"),
        "inclusion": ("time", "term"),
        "variance": ("time",),
    }

    def __init__(
        self,
        exempt: Term | Iterable[Term],
        variance: ArrayLike | None,
        state_variance: StateVarianceOption,
    ) -> None:
        self.exempt = read_terms(exempt, "exempt")
        if isinstance(state_variance, Mapping):
            self.state_variance_terms = read_terms(state_variance, "state_variance")
            state_variance = list(state_variance.values())
        else:
            self.state_variance_terms = None
        self.state_variance = as_array(state_variance, "state_variance")
        self.variance = as_array(variance, "variance")

    def bind_data(
        self, data: RegressionData, dtype: np.dtype, labels: Labels
    ) -> tuple[Self, RegressionData]:
        return self.resolve_term_names(labels), cast_tree(data, dtype)

    def resolve_term_names(self, labels: Labels) -> Self:
        """Return the model with the term names in its options replaced by column indices."""

        def find_indices(terms: tuple[Term, ...], option: str) -> tuple[int, ...]:
            return tuple(find_term_index(term, labels.get("term"), option) for term in terms)

        known_terms = self.state_variance_terms
        if known_terms is not None:
            known_terms = find_indices(known_terms, "state_variance")
        exempt = find_indices(self.exempt, "exempt")
        return replace_static_fields(self, exempt=exempt, state_variance_terms=known_terms)

    def adapt_to_horizon(self, horizon: int) -> Self:
        """Return the model for an outcome that is dated `horizon` periods after its predictors."""
        return self

    def generate_checks(self, data: RegressionData) -> Iterator[Check]:
        yield from data.generate_checks()
        period_count, term_count = data.X.shape
        choose_form(period_count, term_count)  # raises if the problem is too large
        known_terms = self.state_variance_terms
        for term in self.exempt + (known_terms or ()):
            yield Check(not -term_count <= int(term) < term_count, f"X has no column {term}.")
        yield from self.generate_hyperparameter_checks()
        if self.variance is not None:
            require_shape("variance", self.variance, (), (period_count,))
            yield check_positive("variance", self.variance)
        if self.state_variance is not None:
            known_count = term_count if known_terms is None else len(known_terms)
            require_shape("state_variance", self.state_variance, (), (known_count,))
            is_invalid = (self.state_variance < 0) | (self.state_variance == np.inf)
            yield Check(is_invalid.any(), "state_variance must be finite and at least 0.")
        yield Check(
            data.observed.sum() < 2, "The outcome must be observed in at least two periods."
        )

    def generate_hyperparameter_checks(self) -> Iterator[Check]:
        """Yield the checks that each of `hyperparameters` is a positive number."""
        for name in self.hyperparameters:
            require_shape(name, getattr(self, name), ())
            yield check_positive(name, getattr(self, name))

    def _prepare_regression_loop(self, problem: Any, data: StandardizedRegression) -> LoopInputs:
        """Return the loop's inputs, without the options that `problem` already contains."""
        model = replace_static_fields(
            self, exempt=(), state_variance_terms=None, variance=None, state_variance=None
        )
        return LoopInputs(model, problem, choose_regression_buckets(*data.X.shape[-2:]))

    def _expand_state_variance(self, data: RegressionData) -> TermVector:
        """Return each predictor's known state variance, with NaN for those to estimate."""
        unknown = get_namespace(self, data).full_like(data.X[0], np.nan)
        if self.state_variance is None:
            return unknown
        terms = self.state_variance_terms
        indices = slice(None) if terms is None else np.array(terms, int)
        return set_at(unknown, indices, self.state_variance)

    def _standardize_data(
        self, data: RegressionData, scaling: Scaling, state_variance: TermVector
    ) -> StandardizedRegression:
        """Apply `scaling` to `data`, to `variance` and to the expanded `state_variance`."""
        xp = get_namespace(self, data)
        y = xp.where(data.observed, data.y, scaling.y_centre)
        X = xp.where(data.periods[:, None], data.X, 0)
        known_state_variance = None
        if self.state_variance is not None:
            is_estimated = xp.isnan(state_variance)
            scaled = xp.where(is_estimated, 0, state_variance) / scaling.coefficient_scale**2
            known_state_variance = xp.where(is_estimated, -1, scaled)
        known_variance = None
        if self.variance is not None:
            known_variance = xp.broadcast_to(self.variance / scaling.y_scale**2, y.shape)
        period_counts = xp.cumsum(data.periods)
        period_rows = xp.argsort(~data.periods, stable=True)
        earlier_counts = period_counts - data.periods.astype(period_counts.dtype)
        return StandardizedRegression(
            y=scaling.standardize_outcome(y),
            X=scaling.standardize_predictors(X),
            observed=data.observed,
            periods=data.periods,
            is_first_period=data.periods & (period_counts == 1),
            previous_rows=period_rows[xp.maximum(earlier_counts - 1, 0)],
            last_row=xp.argmax(period_counts),
            terms=xp.ones(X.shape[1], bool),
            exempt=set_at(scaling.intercept != 0, np.array(self.exempt, int), True),
            known_state_variance=known_state_variance,
            known_variance=known_variance,
            scaling=scaling,
        )
