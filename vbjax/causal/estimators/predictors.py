"""Predictors: the time averages of units' traits on which donors are matched to a treated unit."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import equinox as eqx
import numpy as np
from jaxtyping import Float

from vbjax.backend.namespace import get_namespace
from vbjax.causal.base import AbstractDirectEstimator
from vbjax.causal.estimators.base import AbstractPlaceboEstimator
from vbjax.causal.masked_statistics import make_equal_weights
from vbjax.causal.standardization import StandardizedPanel
from vbjax.causal.treatment_assignment import (
    TreatmentMasks,
    find_post_treatment_cells,
    read_assignment,
)
from vbjax.data import PanelData
from vbjax.errors import InputError, build_argument_error, describe_value
from vbjax.inference.model import replace_static_fields
from vbjax.typing import Array, PeriodMask
from vbjax.validation import Check, require_count

PredictorMatrix = Float[Array, "predictor unit"]
# The first and last period, inclusive: labels in a dataframe call, and row indices on arrays.
Span = tuple[Any, Any]

MAX_PREDICTORS = 200


class Predictor(NamedTuple):
    """The mean of `variable` over `span` or, if that is None, over the pre-treatment periods."""

    variable: Hashable
    span: Span | None

    def __str__(self) -> str:
        dates = "" if self.span is None else " to ".join(map(str, dict.fromkeys(self.span)))
        return f"{self.variable} {dates}".strip()


def is_label(value: object) -> bool:
    """Return whether `value` can name a single column or period."""
    return isinstance(value, Hashable) and not isinstance(value, tuple | range)


def _parse_predictor(specification: object) -> Predictor:
    parts = specification if isinstance(specification, tuple | list) else ()
    variable, *dates = parts or [specification]
    if len(dates) > 2 or not all(map(is_label, (variable, *dates))):
        raise InputError(
            "A predictor is a column, (column, period) or (column, first period, last period); "
            f"got {describe_value(specification)} in predictors."
        )
    return Predictor(variable, (dates[0], dates[-1]) if dates else None)


def make_span_mask(span: Span | None, default: PeriodMask) -> PeriodMask:
    """Return the mask of the rows in `span`, or `default` if `span` is None."""
    if span is None:
        return default
    rows = np.arange(len(default))
    return (rows >= span[0]) & (rows <= span[1])


def check_span(span: Span, data: PanelData, name: str) -> Check:
    """Require `span` to hold valid row indices that precede all treatment."""
    for row in span:
        require_count(f"On arrays, a row of {name}", row, len(data.Y) - 1, min_value=0)
    return Check(
        find_post_treatment_cells(data).any(axis=1) & make_span_mask(span, data.periods),
        f"The span of {name} includes {{time}}, when treatment has started. End it earlier.",
        ("time",),
    )


def standardize_predictors(predictors: PredictorMatrix, masks: TreatmentMasks) -> PredictorMatrix:
    """Return each donor's predictors minus the unit's, over their sd across donors and unit."""
    xp = get_namespace(predictors, masks)
    included = masks.donors | masks.unit_indicator
    unit_predictors = xp.take(predictors, masks.unit, axis=1)
    differences = xp.where(included[None], predictors - unit_predictors[:, None], 0)
    equal_weights = make_equal_weights(included, predictors)
    variance = (differences - (differences @ equal_weights)[:, None]) ** 2 @ equal_weights
    min_variance = (100 * np.finfo(predictors.dtype).eps) ** 2 * (predictors**2 @ equal_weights)
    has_variance = variance > min_variance
    sd = xp.sqrt(xp.where(has_variance, variance, 1))
    return xp.where(has_variance[:, None], differences / sd[:, None], 0)


class AbstractPredictorEstimator(AbstractPlaceboEstimator, AbstractDirectEstimator):
    """An estimator that matches predictors or, given none, the pre-treatment outcomes."""

    predictors: tuple[Predictor, ...] = eqx.field(static=True)

    def __init__(self, predictors: Iterable[object] = ()) -> None:
        if isinstance(predictors, str | dict) or not np.iterable(predictors):
            raise build_argument_error("predictors", "a list", predictors)
        self.predictors = tuple(map(_parse_predictor, predictors))
        require_count("The number of predictors", len(self.predictors), MAX_PREDICTORS, min_value=0)

    @property
    def trait_names(self) -> list[Hashable]:
        return [predictor.variable for predictor in self.predictors]

    def resolve_labels(self, find_rows: Callable[[Span], Span]) -> Self:
        """Return the estimator with row indices for spans, and trait `k` for predictor `k`."""
        predictors = tuple(
            Predictor(index, None if span is None else find_rows(span))
            for index, (_, span) in enumerate(self.predictors)
        )
        return replace_static_fields(self, predictors=predictors)

    def drop_dated_options(self) -> Self:
        return type(self)()

    def generate_checks(self, data: PanelData) -> Iterator[Check]:
        yield from super().generate_checks(data)
        if not self.predictors:
            return
        if data.traits is None:
            raise InputError("On arrays, predictors are positions in PanelData(..., traits=).")
        for variable, span in self.predictors:
            require_count("A predictor's position", variable, data.traits.shape[2] - 1, min_value=0)
            if span is not None:
                yield check_span(span, data, "a predictor")
        pre_treatment = read_assignment(data).first_cohort.pre_treatment
        _, mask = self._select_traits(data.traits, data.periods, pre_treatment)
        yield Check(
            ~mask.any(axis=1) & data.units[None],
            "The predictor {predictor} has no value for {unit}. Widen its span, or drop that "
            "predictor or that unit.",
            ("predictor", "unit"),
        )

    def compute_predictors(
        self, panel: StandardizedPanel, masks: TreatmentMasks
    ) -> PredictorMatrix:
        """Return the value of each predictor for each unit."""
        if not self.predictors or panel.traits is None:
            return panel.Y[:0]
        xp = get_namespace(panel, masks)
        values, mask = self._select_traits(panel.traits, masks.periods, masks.pre_treatment)
        counts = xp.maximum(mask.sum(axis=1, dtype=values.dtype), 1)
        return xp.where(mask, values, 0).sum(axis=1) / counts

    def _select_traits(
        self, traits: Array, periods: PeriodMask, pre_treatment: PeriodMask
    ) -> tuple[Array, Array]:
        """Return each predictor's trait (predictor, time, unit), and the cells that it averages."""
        xp = get_namespace(traits, pre_treatment)
        values = xp.stack([traits[:, :, variable] for variable, _ in self.predictors])
        rows = [make_span_mask(span, pre_treatment) & periods for _, span in self.predictors]
        return values, xp.stack(rows)[:, :, None] & xp.isfinite(values)
