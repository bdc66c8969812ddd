"""Average effects over signals and years, with two-way clustered standard errors.

Signals are correlated, so errors are clustered by calendar year. That includes the untreated years,
whose noise enters every counterfactual: they get the weights that two-way fixed effects imply
(Borusyak, Jaravel and Spiess 2024). Clustering by signal adds the serial correlation.
"""

from typing import final

import numpy as np

from vbjax.posterior import student_t


@final
class EffectPooler:
    """Averages the effects of one event. All arrays have a row a year and a column a signal.

    `residuals` are those of the untreated cells, and NaN in the others. `level` is the confidence
    level of the intervals.
    """

    def __init__(self, residuals: np.ndarray, level: float) -> None:
        self.level = level
        self._untreated = ~np.isnan(residuals)
        self._residuals = np.nan_to_num(residuals)
        W = self._untreated.astype(float)
        self._untreated_counts = np.maximum(W.sum(axis=0), 1)
        # The Gram matrix of the year effects, with the signal effects partialled out.
        year_gram = np.diag(W.sum(axis=1)) - W / self._untreated_counts @ W.T
        self._inverse_year_gram = np.linalg.pinv(year_gram, 1e-10)

    def _compute_untreated_weights(self, treated_weights: np.ndarray) -> np.ndarray:
        """Return each untreated cell's weight in the weighted sum of the counterfactuals."""
        signal_terms = treated_weights.sum(axis=0) / self._untreated_counts
        year_imbalance = treated_weights.sum(axis=1) - self._untreated @ signal_terms
        year_terms = self._inverse_year_gram @ year_imbalance
        signal_terms = signal_terms - year_terms @ self._untreated / self._untreated_counts
        return self._untreated * (year_terms[:, None] + signal_terms)

    def _compute_slope_weights(self, covariate: np.ndarray) -> np.ndarray:
        """Return each untreated cell's weight in the two-way fixed-effects slope on `covariate`."""
        covariate = self._untreated * covariate
        within = covariate - self._compute_untreated_weights(covariate)
        sum_of_squares = (within**2).sum()
        return within / sum_of_squares if sum_of_squares > 1e-6 else np.zeros_like(within)

    def estimate_slope(self, covariate: np.ndarray) -> float:
        """Return the slope of the residuals on `covariate`, or zero if it is not identified."""
        return float((self._compute_slope_weights(covariate) * self._residuals).sum())

    def estimate_average(
        self,
        differences: np.ndarray,
        mask: np.ndarray,
        baseline_mask: np.ndarray | None = None,
        *,
        covariate: np.ndarray | None = None,
    ) -> dict[str, float]:
        """Return the mean of `differences` over `mask`, minus that over any `baseline_mask`.

        The keys are `effect`, `se`, `lower`, `upper` and the number of `signals`. The estimates
        are NaN if either mask covers fewer than two years. If `differences` are net of
        `estimate_slope(covariate)`, the standard error includes that estimate's.
        """
        signed_masks = [(1, mask)] if baseline_mask is None else [(1, mask), (-1, baseline_mask)]
        effect = 0.0
        weights = np.zeros_like(differences)
        scores = np.zeros_like(differences)
        for sign, cells in signed_masks:
            cells = cells & ~np.isnan(differences)
            if cells.any(axis=1).sum() < 2:
                return dict.fromkeys(["effect", "se", "lower", "upper"], np.nan) | {"signals": 0}
            mean = differences[cells].mean()
            effect += sign * mean
            weights += sign * cells / cells.sum()
            scores += np.where(cells, sign * (differences - mean) / cells.sum(), 0)

        year_weights = abs(weights).sum(axis=1)
        effective_year_count = max(year_weights.sum() ** 2 / (year_weights @ year_weights), 2)
        df = effective_year_count - 1.0
        scores *= (effective_year_count / df) ** 0.5
        treated_weights = weights * ~self._untreated
        untreated_weights = self._compute_untreated_weights(treated_weights)
        if covariate is not None:
            imbalance = ((treated_weights - untreated_weights) * covariate).sum()
            untreated_weights += imbalance * self._compute_slope_weights(covariate)
        year_scores = (scores - untreated_weights * self._residuals).sum(axis=1)
        serial_covariance = max((scores.sum(axis=0) ** 2).sum() - (scores**2).sum(), 0)
        se = float((year_scores**2).sum() + serial_covariance) ** 0.5
        half_width = se * float(student_t.compute_quantile((1 + self.level) / 2, np.asarray(df)))
        return {
            "effect": effect,
            "se": se,
            "lower": effect - half_width,
            "upper": effect + half_width,
            "signals": int(weights.any(axis=0).sum()),
        }
