"""`FactorImputation` as the model of a unit and its donors."""

from collections.abc import Iterator, Mapping
from typing import ClassVar, Self, final

from vbjax.backend.namespace import get_namespace
from vbjax.causal.base import COMMON_DIMS, AbstractDirectEstimator
from vbjax.causal.estimators.base import AbstractPlaceboEstimator, PointEstimate
from vbjax.causal.masked_statistics import make_equal_weights
from vbjax.causal.standardization import StandardizedPanel
from vbjax.causal.treatment_assignment import (
    TreatmentMasks,
    find_post_treatment_cells,
    read_assignment,
)
from vbjax.data import PanelData
from vbjax.inference.model import replace_static_fields
from vbjax.models.factors import rank_selection
from vbjax.models.factors.imputation import FactorImputation
from vbjax.posterior.marginals import Marginal, Point
from vbjax.typing import Series
from vbjax.validation import Check, require_instance


@final
class DonorFactors(AbstractPlaceboEstimator, AbstractDirectEstimator):
    """A factor model of a unit and its donors, with the unit's treated periods as missing values.

    The counterfactual is the unit's common component. `vb.counterfactual` applies this wrapper to
    a `FactorImputation` automatically. Its additional output is `factors`, the number of factors.

    Parameters
    ----------
    model : FactorImputation
        The factor model. A number of factors that it selects is reused for the placebos.

    Examples
    --------
    >>> import vbjax as vb
    >>> panel = vb.datasets.prop99()
    >>> method = vb.DonorFactors(vb.FactorImputation(factors=2))
    >>> study = vb.counterfactual(
    ...     panel, "cigsale", "state", "year", treatment="treated", method=method
    ... )
    >>> round(study.att)
    -6
    """

    model: FactorImputation

    dims: ClassVar[Mapping[str, tuple[str, ...]]] = {**COMMON_DIMS, "factors": ()}
    allows_missing_donors: ClassVar[bool] = True
    is_exchangeable: ClassVar[bool] = True
    max_placebos: ClassVar[int] = 50

    def __check_init__(self) -> None:
        require_instance("model", self.model, FactorImputation, "a vb.FactorImputation()")

    @property
    def name(self) -> str:
        return "FactorImputation"

    def drop_dated_options(self) -> Self:
        return replace_static_fields(self, model=replace_static_fields(self.model, factors=None))

    def generate_checks(self, data: PanelData) -> Iterator[Check]:
        yield from super().generate_checks(data)
        max_factors = read_assignment(data).max_factors
        yield from rank_selection.generate_checks(self.model.factors, max_factors, data)
        yield self.model.check_overlap(data.observed & ~find_post_treatment_cells(data))

    def tune_hyperparameters(self, panel: StandardizedPanel) -> Self:
        if self.model.factors is not None:
            return self
        decomposition, _ = self.model.decompose_panel(panel.Y, panel.untreated)
        model = replace_static_fields(self.model, factors=decomposition.factors.shape[1])
        return replace_static_fields(self, model=model)

    def estimate_unit(
        self, panel: StandardizedPanel, y: Series, masks: TreatmentMasks
    ) -> PointEstimate:
        xp = get_namespace(panel, y, masks)
        is_unit = masks.unit_indicator
        donor_cells = panel.untreated & masks.donors[None] & masks.periods[:, None]
        observed = xp.where(is_unit[None], masks.training[:, None], donor_cells)
        # The published estimator is not translation invariant, so it needs the data's location.
        mean_offset = xp.where(observed, panel.offset, 0).sum() / observed.sum(dtype=y.dtype)
        location = mean_offset / panel.scale * float(self.model.published)
        Y = xp.where(is_unit[None], y[:, None], panel.Y) + location
        decomposition, converged = self.model.decompose_panel(Y, observed)
        path = decomposition.common @ is_unit.astype(y.dtype) - location
        return PointEstimate(path, make_equal_weights(masks.donors, y), converged=converged)

    def build_outputs(
        self, panel: StandardizedPanel, estimate: PointEstimate
    ) -> dict[str, Marginal]:
        return {"factors": Point(get_namespace(panel).asarray(self.model.factors, panel.Y.dtype))}
