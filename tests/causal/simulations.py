"""Simulated study designs, as long tables with the columns `y`, `i`, `t` and `d`."""

import numpy as np
import pandas as pd

import vbjax as vb


def build_table(Y, starts, **unit_columns):
    """The unit in column `i` of `Y` is treated from row `starts[i]` on, if it has an entry."""
    period_count, unit_count = Y.shape
    starts = np.append(starts, np.full(unit_count - len(starts), period_count))
    t, i = np.indices(Y.shape).reshape(2, -1)
    columns = {name: np.asarray(values)[i] for name, values in unit_columns.items()}
    return pd.DataFrame({"t": t, "i": i, "y": Y.ravel(), "d": t >= starts[i], **columns})


def fit_table(table, method=None, **options):
    return vb.counterfactual(table, "y", "i", "t", treatment="d", method=method, **options)


def draw_ar1(rng, shape, coefficient):
    """Stationary AR(1) columns, or random walks, with standard normal innovations."""
    values = rng.normal(size=shape)
    if coefficient < 1:
        values[0] /= (1 - coefficient**2) ** 0.5
    for row in range(1, len(values)):
        values[row] += coefficient * values[row - 1]
    return values


def draw_outcomes(rng, period_count, unit_count, persistence=0.5):
    """Unit effects, random-walk period effects, and AR(1) noise."""
    effects = rng.normal(50, 3, unit_count) + draw_ar1(rng, (period_count, 1), 1)
    return effects + draw_ar1(rng, (period_count, unit_count), persistence)


def simulate_clusters(seed, cluster_count, treated_count, size=6, period_count=30):
    """Counties share their state's AR(0.5) shocks. The first states are treated for a fifth."""
    rng = np.random.default_rng(seed)
    state = np.repeat(np.arange(cluster_count), size)
    Y = draw_outcomes(rng, period_count, len(state), persistence=0)
    Y += draw_ar1(rng, (period_count, cluster_count), 0.5)[:, state]
    return build_table(Y, [period_count * 4 // 5] * (treated_count * size), state=state)


def simulate_adopters(seed, starts, unit_count, period_count, persistence=0.5, trend=0.0):
    """The treatment has no effect, but the adopters have a linear `trend` of their own."""
    Y = draw_outcomes(np.random.default_rng(seed), period_count, unit_count, persistence)
    Y[:, : len(starts)] += trend * np.arange(period_count)[:, None]
    return build_table(Y, starts)


def simulate_unusual_unit(seed, noise=1.0, size=1.0):
    """Twenty donors load on two factors. The treated unit is noisier, or larger, by a factor."""
    rng = np.random.default_rng(seed)
    errors = draw_ar1(rng, (40, 21), 0.3)
    errors[:, 0] *= noise
    Y = 30 + draw_ar1(rng, (40, 2), 1) @ rng.uniform(size=(2, 21)) + errors
    Y[:, 0] *= size
    return build_table(Y, [30])


def simulate_markets(seed, period_count=90, unit_count=20):
    """Daily sales, with a weekly pattern, a common trend, and noise that falls with the size.

    The markets' sizes are the same for all seeds.
    """
    sizes = np.exp(np.random.default_rng(0).normal(7, 0.6, unit_count))
    rng = np.random.default_rng(seed)
    common = 0.01 * draw_ar1(rng, (period_count, 1), 1)
    common += 0.1 * np.sin(2 * np.pi * np.arange(period_count) / 7)[:, None]
    noise = 1.5 / sizes**0.5 * draw_ar1(rng, (period_count, unit_count), 0.4)
    return build_table(sizes * np.exp(common + noise), [])


def covers_zero(study):
    lower, upper = study.att_interval
    return lower <= 0 <= upper
